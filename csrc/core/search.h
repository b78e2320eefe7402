// The problems of finding the most similar stored tasks.
#pragma once

#include "core/views.h"

namespace uapml {

// The candidates are cut into slabs, and the tasks into blocks. An item ranks one slab for one
// block, and leaves each task's best in a sorted list. The slabs do not multiply with the memory.
template <class T>
struct Ranking {
  int tasks, task_blocks, slabs;
  Index candidates;
  int unit;               // slabs start at its multiples
  int kept;               // the length of a list
  Matrix<T> scores;       // [B, slabs * kept]
  Matrix<Index> indices;  // likewise
};

template <class T>
struct MergeRanks : Ranking<T> {
  int k;
  Matrix<T> similarity;
  Matrix<Index> index;
};

template <class T>
struct CosineSearch : Ranking<T> {
  int size;
  Matrix<const T> outputs, vectors;
  bool per_task;  // each task has candidates of its own
};

// Logits are taken relative to one class, which saves that class's share of every product.
template <class T>
struct TaskSearch : Ranking<T> {
  int examples, features, ways, size;
  bool gate;
  Matrix<const T> support;  // [B * N, H]
  Matrix<const Index> labels;
  Matrix<const T> prompt, memory, prompt_weight, weight, bias;

  // PrepareTasks writes these.
  Matrix<T> factors;  // of the prompt for the gate, [B * N * (C - 1), P]; else [B * (C - 1), H]
  Matrix<T> offsets;  // [B, N * (C - 1)]
  Matrix<T> own;      // [B, N * C]: the probabilities under the task's own prompt, 0 for padding
};

template <class T>
struct PrepareTasks : TaskSearch<T> {
  int span;  // the examples of an item
};

}  // namespace uapml
