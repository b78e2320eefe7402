// The two kinds of `Block` that a team runs on. Only nvcc compiles this.
#pragma once

#include "cuda/lanes.h"

namespace uapml::cuda {

struct DeviceBlock {
  static constexpr bool kSpans = false;

  // Read anew each time. Otherwise every operation's indices are computed at the start, and spill.
  __device__ static int rank() {
    int thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
  }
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
  static constexpr bool kSpans = true;

  unsigned* arrivals;  // starts at zero

  __device__ static int rank() {
    const unsigned thread = DeviceBlock::rank();
    return (thread / kWarp * gridDim.y + blockIdx.y) * kWarp + thread % kWarp;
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
