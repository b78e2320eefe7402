// A thread's place in its warp, and the warp's vote.
#pragma once

#include "cuda/team.h"

namespace uapml::UAPML_TARGET {

template <class Block>
UAPML_KERNEL int lane_of(Block block) {
  return block.rank() & (kWarp - 1);
}

template <class Block>
UAPML_KERNEL int warp_of(Block block) {
  return block.rank() >> kWarpBits;
}

template <class Block>
UAPML_KERNEL bool any_lane([[maybe_unused]] Block block, bool holds) {
#ifdef __CUDA_ARCH__
  return __any_sync(0xffffffffu, holds);
#else
  int found = holds;
  for (int mask = 1; mask < kWarp; mask *= 2) found |= block.exchange(found, mask);
  return found;
#endif
}

}  // namespace uapml::UAPML_TARGET
