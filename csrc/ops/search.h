// The launchers of cosine_search and task_search.
#pragma once

#include "ops/call.h"

namespace uapml {

// Shares the search out, and reads k and the outputs.
template <class T>
MergeRanks<T> read_ranking(Call& call, int tasks, const Argument& candidates) {
  call.require(candidates.dimensions >= 2, "a matrix of candidates");
  MergeRanks<T> r{};
  r.tasks = tasks;
  r.candidates = candidates.shape[candidates.dimensions - 2];
  call.require(r.candidates < Index(1) << 40, "fewer than 2^40 candidates");
  r.k = call.count("results");
  call.require(r.k > 0, "k of at least 1");
  r.similarity = call.matrix<T>(call.next(), tasks, r.k);
  r.index = call.matrix<Index>(call.next(), tasks, r.k);

  // An item for each thread, or a few for each multiprocessor of a large GPU.
  const int items = call.context.device < 0 ? call.context.threads : 528;
  r.slabs = int(most<Index>(least<Index>(items, r.candidates / most(128, r.k)), 1));
  r.task_blocks = most(least(tasks, items / r.slabs), 1);
  r.kept = int(most<Index>(least<Index>(r.k, ceil_div<Index>(r.candidates, r.slabs)), 1));
  return r;
}

template <class T>
void lay_out_heaps(Arena& arena, Ranking<T>& r) {
  r.scores = arena.matrix<T>(r.tasks, Index(r.slabs) * r.kept);
  r.indices = arena.matrix<Index>(r.tasks, Index(r.slabs) * r.kept);
}

template <class T>
void launch_cosine_search(Call& call) {
  const Argument &outputs = call.next(), &candidates = call.next();
  const int B = call.extent(outputs, -2, "tasks"), M = call.extent(outputs, -1, "outputs");
  MergeRanks<T> ranking = read_ranking<T>(call, B, candidates);
  const bool per_task = candidates.dimensions == 3;
  const auto queries = call.matrix<const T>(outputs, B, M);
  const auto vectors =
      call.matrix<const T>(candidates, ranking.candidates, Index(M) * (per_task ? B : 1));
  call.workspace([&](Arena& arena) { lay_out_heaps(arena, ranking); });
  run_on_device(CosineSearch<T>{ranking, M, queries, {vectors.data, M}, per_task}, call.context);
  run_on_device(ranking, call.context);
}

template <class T>
void launch_task_search(Call& call) {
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
  MergeRanks<T> ranking = read_ranking<T>(call, B, memory);

  p.support = call.matrix<const T>(support, B * N, H);
  p.labels = call.optional<const Index>(labels, B, N);
  p.prompt = call.matrix<const T>(prompt, B, P);
  p.memory = call.matrix<const T>(memory, ranking.candidates, P);
  p.prompt_weight = call.matrix<const T>(prompt_weight, H, P);
  p.weight = call.per_task<T>(weight, B, C * H);
  p.bias = call.per_task<T>(bias, B, C);
  call.workspace([&](Arena& arena) {
    lay_out_heaps(arena, ranking);
    p.rows = arena.matrix<Index>(B, 1 + N);
    p.factors = p.gate ? arena.matrix<T>(B * N * (C - 1), P) : arena.matrix<T>(B * (C - 1), H);
    p.offsets = arena.matrix<T>(B, N * (C - 1));
    p.own = arena.matrix<T>(B, N * C);
    p.own_scale = arena.matrix<T>(B, 1);
  });
  static_cast<Ranking<T>&>(p) = ranking;
  run_on_device(p, call.context);
  run_on_device<TaskSearch<T>>(p, call.context);
  run_on_device(ranking, call.context);
}

}  // namespace uapml
