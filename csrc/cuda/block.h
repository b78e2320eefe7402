// What one thread block does with a problem.
#pragma once

#include "cuda/team.h"
// The team comes first.
#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

template <class Problem>
Index scratch_bytes(const Problem& problem) {
  Arena measure(nullptr, kRowAlignment);
  [[maybe_unused]] const Algorithm<Problem> layout(problem, 1, measure);
  return measure.used();
}

// Takes every `blocks`-th item, from the block's own number on.
template <template <class> class Problem, class T, class Block>
UAPML_KERNEL void run_block(const Problem<T>& problem, Block block, int number, int blocks,
                            int items, void* scratch) {
  Arena arena(scratch, kRowAlignment);
  const Algorithm<Problem<T>> algorithm(problem, 1, arena);
  Team<T, Block> team(block);
  for (int item = number; item < items; item += blocks) algorithm.run(team, item, 1);
}

}  // namespace uapml::UAPML_TARGET
