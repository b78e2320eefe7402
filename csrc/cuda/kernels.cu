// Launches the algorithms on a GPU. Compiled once for each UAPML_PART.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/block.h"
#include "cuda/device_blocks.h"
#include UAPML_PART_HEADER

namespace uapml::cuda {

namespace {

// An algorithm may name its own kThreads, a power of two, and kBlocksPerProcessor.
template <class A, class = void>
constexpr int kThreads = 256;
template <class A>
constexpr int kThreads<A, std::void_t<decltype(A::kThreads)>> = A::kThreads;
template <class A, class = void>
constexpr int kBlocks = 1;
template <class A>
constexpr int kBlocks<A, std::void_t<decltype(A::kBlocksPerProcessor)>> = A::kBlocksPerProcessor;

#define UAPML_GLOBAL(Problem) \
  __global__ void __launch_bounds__(kThreads<Algorithm<Problem>>, kBlocks<Algorithm<Problem>>)

// The usual kernel. The compiler knows that its scratch is shared memory, and finds the pieces in
// constant memory, so that they take no registers.
template <class Problem>
UAPML_GLOBAL(Problem)
in_shared(const __grid_constant__ Problem problem, int items,
          const __grid_constant__ Layout layout) {
  extern __shared__ __align__(16) char shared[];
  run_block(problem, DeviceBlock{}, blockIdx.x, gridDim.x, items, Arena(shared, layout));
}

// For any size. The workspace holds a line for each team's barrier, and then the teams' scratch.
constexpr int kBarrierBytes = 128;

template <class Problem>
UAPML_GLOBAL(Problem)
in_workspace(const __grid_constant__ Problem problem, int items, char* workspace, Index bytes) {
  char* const own = workspace + gridDim.x * kBarrierBytes + blockIdx.x * bytes;
  const DeviceBlocks block{{}, reinterpret_cast<unsigned*>(workspace + blockIdx.x * kBarrierBytes)};
  run_block(problem, block, blockIdx.x, gridDim.x, items, Arena(own, kRowAlignment));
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

// A barrier between blocks costs as much as the first number of multiply-adds in one block. Once
// it is paid, a block earns its place with the second.
constexpr double kSpreadCost = 1e5, kBlockCost = 4e3;

// The blocks of a team: several if large items would leave processors idle.
int team_blocks(const Work& work, bool fits_shared, int processors, int device) {
  if (!work.phases || (fits_shared && work.item_cost < kSpreadCost * work.phases)) return 1;
  if (!attribute(cudaDevAttrCooperativeLaunch, device)) return 1;
  int blocks = 1;
  while (2 * blocks * Index(work.items) <= processors &&
         blocks * kBlockCost * work.phases < work.item_cost) {
    blocks *= 2;
  }
  return blocks;
}

template <class Problem>
void launch_in_workspace(const Problem& problem, int items, dim3 grid, int threads,
                         Context& context) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const Index bytes = scratch_bytes(problem, threads * grid.y);
  char* const workspace = static_cast<char*>(context.allocate(grid.x * (kBarrierBytes + bytes)));
  cudaLaunchAttribute together{cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  cudaLaunchConfig_t config{grid, dim3(threads), 0, stream, &together, grid.y > 1};
  if (grid.y > 1)
    check(cudaMemsetAsync(workspace, 0, grid.x * kBarrierBytes, stream), "clear barriers");
  check(cudaLaunchKernelEx(&config, in_workspace<Problem>, problem, items, workspace, bytes),
        "launch a kernel");
}

}  // namespace

template <class Problem>
void run(const Problem& problem, Context& context) {
  const Work work = Algorithm<Problem>::work(problem);
  const int items = work.items, device = context.device;
  if (items == 0) return;
  int threads = kThreads<Algorithm<Problem>>;
  while (threads > 2 * kWarp && threads / 2 >= work.width) threads /= 2;
  const DeviceGuard guard(device);
  Layout layout;
  const Index bytes = scratch_bytes(problem, threads, &layout);
  const int shared_limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const int processors = attribute(cudaDevAttrMultiProcessorCount, device);

  const bool fits = bytes <= shared_limit && layout.count <= Layout::kPieces;
  if (const int blocks = team_blocks(work, fits, processors, device); !fits || blocks > 1) {
    // Only as many teams as run at once, so that the workspace does not grow with the tasks.
    const dim3 grid(least(items, 2 * processors), blocks);
    return launch_in_workspace(problem, items, grid, threads, context);
  }
  // Many short phases leave most of a large block waiting, so items that queue get small blocks.
  for (Index together = 2; work.phases && threads > 4 * kWarp; together *= 2, threads /= 2) {
    if (items < together * processors * 3 / 4 || together * bytes > shared_limit) break;
  }
  if (bytes > 48 << 10) {
    // Always the full limit, so that calls from several threads cannot lower each other's.
    check(cudaFuncSetAttribute(in_shared<Problem>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit),
          "reserve shared memory");
  }
  in_shared<<<items, threads, bytes, static_cast<cudaStream_t>(context.stream)>>>(problem, items,
                                                                                  layout);
  check(cudaGetLastError(), "launch a kernel");
}

UAPML_PART(UAPML_INSTANTIATE)

}  // namespace uapml::cuda
