// The launchers of cosine_search and task_search.
#pragma once

#include "ops/call.h"

namespace uapml {

// How a search fills a GPU.
struct SearchGrid {
  int blocks;        // a multiple of those that run at once
  int candidates;    // fewer leave a block's lanes idle
  int fewest_tasks;  // fewer would cost a block as much
};

template <class T>
void share_among_threads(MergeRanks<T>& r, int threads) {
  r.unit = 1;
  r.slabs = int(most<Index>(least<Index>(threads, r.candidates / most(128, r.k)), 1));
  r.task_blocks = most(least(r.tasks, threads / r.slabs), 1);
}

template <class T>
void share_among_blocks(MergeRanks<T>& r, SearchGrid grid) {
  // Past this many tasks a block gains nothing from reading a candidate once for them all. Long
  // lists are slow to fill, so they get many slabs in any case.
  constexpr int kMostTasks = 32, kPlacesForSlab = 16;
  const int groups = most(ceil_div(r.tasks, kMostTasks), 1);
  const int wanted = least(most(grid.blocks / groups, r.k / kPlacesForSlab), grid.blocks);
  r.unit = grid.candidates;
  r.slabs = int(most<Index>(least<Index>(wanted, ceil_div<Index>(r.candidates, r.unit)), 1));
  r.task_blocks = most(least(ceil_div(r.tasks, grid.fewest_tasks), grid.blocks / r.slabs), groups);
}

// Shares the search out, and reads k and the outputs.
template <class T>
MergeRanks<T> read_ranking(Call& call, int tasks, const Argument& candidates, SearchGrid grid) {
  call.require(candidates.dimensions >= 2, "a matrix of candidates");
  MergeRanks<T> r{};
  r.tasks = tasks;
  r.candidates = candidates.shape[candidates.dimensions - 2];
  call.require(r.candidates < Index(1) << 40, "fewer than 2^40 candidates");
  r.k = call.count("results");
  call.require(r.k > 0, "k of at least 1");
  r.similarity = call.matrix<T>(call.next(), tasks, r.k);
  r.index = call.matrix<Index>(call.next(), tasks, r.k);

  if (call.context.device < 0) {
    share_among_threads(r, call.context.threads);
  } else {
    share_among_blocks(r, grid);
  }
  const Index longest = ceil_div<Index>(r.candidates, Index(r.unit) * r.slabs) * r.unit;
  r.kept = int(most<Index>(least<Index>(r.k, least(longest, r.candidates)), 1));
  return r;
}

template <class T>
void lay_out_lists(Arena& arena, Ranking<T>& r) {
  r.scores = arena.matrix<T>(r.tasks, Index(r.slabs) * r.kept);
  r.indices = arena.matrix<Index>(r.tasks, Index(r.slabs) * r.kept);
}

template <class T>
void launch_cosine_search(Call& call, int processors = kProcessors) {
  const Argument &outputs = call.next(), &candidates = call.next();
  const int B = call.extent(outputs, -2, "tasks"), M = call.extent(outputs, -1, "outputs");
  const bool per_task = candidates.dimensions == 3;
  MergeRanks<T> ranking =
      read_ranking<T>(call, B, candidates, {4 * processors, 32, per_task ? 1 : 4});
  const auto queries = call.matrix<const T>(outputs, B, M);
  const auto vectors =
      call.matrix<const T>(candidates, ranking.candidates, Index(M) * (per_task ? B : 1));
  call.workspace([&](Arena& arena) { lay_out_lists(arena, ranking); });
  run_on_device(CosineSearch<T>{ranking, M, queries, {vectors.data, M}, per_task}, call.context);
  run_on_device(ranking, call.context);
}

template <class T>
void launch_task_search(Call& call, int processors = kProcessors) {
  const Argument &support = call.next(), &prompt = call.next(), &memory = call.next();
  const Argument &prompt_weight = call.next(), &weight = call.next(), &bias = call.next();
  const Argument& labels = call.next();
  PrepareTasks<T> p{};
  p.gate = call.choice({"shift", "gate"});
  const Index B = call.extent(support, -3, "tasks");
  const Index N = p.examples = call.extent(support, -2, "support examples");
  const Index H = p.features = call.extent(support, -1, "features");
  const Index C = p.ways = call.extent(bias, -1, "classes");
  const Index P = p.size = call.extent(memory, -1, "prompt dimensions");
  call.require(C > 0, "at least one class");
  call.limited(double(N) * C, "support examples times classes");
  MergeRanks<T> ranking = read_ranking<T>(call, B, memory, {6 * processors, 128, 1});
  // A GPU prepares each example in a block of its own, while an int can count them.
  p.span = call.context.device < 0 || B * N > kMaxSize ? most(p.examples, 1) : 1;

  p.support = call.matrix<const T>(support, B * N, H);
  p.labels = call.optional<const Index>(labels, B, N);
  p.prompt = call.matrix<const T>(prompt, B, P);
  p.memory = call.matrix<const T>(memory, ranking.candidates, P);
  p.prompt_weight = call.matrix<const T>(prompt_weight, H, P);
  p.weight = call.per_task<T>(weight, B, C * H);
  p.bias = call.per_task<T>(bias, B, C);
  call.workspace([&](Arena& arena) {
    lay_out_lists(arena, ranking);
    p.factors = p.gate ? arena.matrix<T>(B * N * (C - 1), P) : arena.matrix<T>(B * (C - 1), H);
    p.offsets = arena.matrix<T>(B, N * (C - 1));
    p.own = arena.matrix<T>(B, N * C);
  });
  static_cast<Ranking<T>&>(p) = ranking;
  run_on_device(p, call.context);
  run_on_device<TaskSearch<T>>(p, call.context);
  run_on_device(ranking, call.context);
}

}  // namespace uapml
