// Launches the algorithms on a GPU. Compiled once for each UAPML_PART.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/block.h"
#include UAPML_PART_HEADER

namespace uapml::cuda {

constexpr int kThreads = 256;

struct DeviceBlock {
  __device__ static int rank() { return threadIdx.x; }
  __device__ static int size() { return blockDim.x; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void sync_warp() { __syncwarp(); }
  template <class T>
  __device__ static T exchange(T value, int mask) {
    return __shfl_xor_sync(0xffffffffu, value, mask);
  }
};

namespace {

// Scratch memory is shared memory, unless `workspace` is given.
template <class Problem>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ Problem problem, int items, char* workspace, Index bytes) {
  extern __shared__ __align__(16) char shared[];
  run_block(problem, DeviceBlock{}, blockIdx.x, gridDim.x, items,
            workspace ? workspace + blockIdx.x * bytes : shared);
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("uapml_ext: CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "read the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "select the tensors' device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "read the device's limits");
  return value;
}

}  // namespace

template <class Problem>
void run(const Problem& problem, Context& context) {
  const Work work = Algorithm<Problem>::work(problem);
  const int items = work.items;
  if (items == 0) return;
  int threads = kThreads;
  while (threads > 2 * kWarp && threads / 2 >= work.width) threads /= 2;
  const DeviceGuard guard(context.device);
  const Index bytes = scratch_bytes(problem);
  const int shared_limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device);

  int blocks = items;
  char* workspace = nullptr;
  if (bytes > shared_limit) {
    // Only as many blocks as run at once, so that the workspace does not grow with the tasks.
    blocks = least(items, 2 * attribute(cudaDevAttrMultiProcessorCount, context.device));
    workspace = static_cast<char*>(context.allocate(blocks * bytes));
  } else if (bytes > 48 << 10) {
    // Always the full limit, so that calls from several threads cannot lower each other's.
    check(cudaFuncSetAttribute(kernel<Problem>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit),
          "reserve shared memory");
  }
  kernel<<<blocks, threads, workspace ? 0 : bytes, static_cast<cudaStream_t>(context.stream)>>>(
      problem, items, workspace, bytes);
  check(cudaGetLastError(), "launch a kernel");
}

UAPML_PART(UAPML_INSTANTIATE)

}  // namespace uapml::cuda
