// Searches that reach each path of the CUDA primitives.
#pragma once

#include "ops/search.h"
#include "scenario.h"

namespace uapml {

// On a GPU of one multiprocessor, a few hundred candidates give a block several chunks.
template <class T>
void search(Scenario<T>& s, void (*launcher)(Call&, int), Arguments arguments, Index k) {
  const Index tasks = arguments[0].shape[0];
  arguments.insert(arguments.end(),
                   {number(k), s.output({tasks, k}), s.template output<Index>({tasks, k})});
  Call call("search", arguments, s);
  launcher(call, 1);
}

template <class T>
void cosine_searches(Scenario<T>& s) {
  // Tasks, candidates, size and k: three widths of streaming, then tiles.
  const Index cases[][4] = {{3, 2100, 6, 2}, {5, 50, 37, 4}, {1, 170, 133, 40}, {19, 530, 35, 1}};
  for (const auto& [B, stored, M, k] : cases) {
    search(s, launch_cosine_search<T>, {s.normal({B, M}), s.normal({stored, M})}, k);
  }
  search(s, launch_cosine_search<T>, {s.normal({2, 5}), s.normal({2, 7, 5})}, 9);
  // Equal candidates tie.
  search(s, launch_cosine_search<T>, {s.normal({2, 1}, 0, 2), s.normal({150, 1}, 0, 4)}, 5);
}

template <class T>
void task_searches(Scenario<T>& s) {
  // Tasks, examples, classes and stored prompts: each shape of tile, then several chunks.
  const Index cases[][4] = {{2, 4, 6, 9}, {1, 3, 9, 9}, {1, 2, 22, 9}, {5, 7, 3, 800}};
  const Index H = 37, P = 9;
  for (const char* merge : {"shift", "gate"}) {
    for (const auto& [B, N, C, stored] : cases) {
      search(s, launch_task_search<T>,
             {s.normal({B, N, H}), s.normal({B, P}), s.normal({stored, P}), s.normal({H, P}, 0.3),
              s.normal({B, C, H}, 0.2), s.normal({C}), s.labels({B, N}, C), text(merge)},
             3);
    }
  }
}

}  // namespace uapml
