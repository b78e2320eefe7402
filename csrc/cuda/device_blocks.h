// The two kinds of `Block` that a team runs on. Only nvcc compiles this.
#pragma once

#include "cuda/lanes.h"

namespace uapml::cuda {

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

// The blocks with one blockIdx.x: a power of two, which a cooperative launch keeps running
// together. Warps take their ranks from the blocks in turn, so that little work still reaches every
// block.
struct DeviceBlocks : DeviceBlock {
  unsigned* arrivals;  // starts at zero

  __device__ static int rank() {
    return (threadIdx.x / kWarp * gridDim.y + blockIdx.y) * kWarp + threadIdx.x % kWarp;
  }
  __device__ static int size() { return blockDim.x * gridDim.y; }
  __device__ void sync() const {
    __syncthreads();
    if (gridDim.y > 1) wait_for_blocks(arrivals);
  }

 private:
  __device__ __noinline__ static void wait_for_blocks(unsigned* arrivals) {
    if (threadIdx.x == 0) {
      unsigned seen;
      asm volatile("atom.release.gpu.add.u32 %0, [%1], 1;" : "=r"(seen) : "l"(arrivals) : "memory");
      const unsigned all = (seen | (gridDim.y - 1)) + 1;
      do {
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
      } while (int(seen - all) < 0);
    }
    __syncthreads();
  }
};

}  // namespace uapml::cuda
