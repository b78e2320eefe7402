// What one team does with a problem.
#pragma once

#include "cuda/team.h"
// The team comes first.
#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

// The scratch memory of a team of `threads`. Also fills `layout`, if given.
template <template <class> class Problem, class T>
Index scratch_bytes(const Problem<T>& problem, int threads, Layout* layout = nullptr) {
  Arena measure(nullptr, kRowAlignment, layout);
  [[maybe_unused]] const Algorithm<Problem<T>> algorithm(problem, 1, measure);
  measure.vector<T>(threads);
  return measure.used();
}

// Takes every `teams`-th item, from the team's own number on.
template <template <class> class Problem, class T, class Block>
UAPML_KERNEL void run_block(const Problem<T>& problem, Block block, int number, int teams,
                            int items, Arena arena) {
  const Algorithm<Problem<T>> algorithm(problem, 1, arena);
  Team<T, Block> team(block, arena.vector<T>(block.size()));
  for (int item = number; item < items; item += teams) algorithm.run(team, item, 1);
}

}  // namespace uapml::UAPML_TARGET
