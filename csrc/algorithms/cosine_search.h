// cosine_search, and the merge of the slabs' heaps that ends both searches.
#pragma once

#include "algorithms/ranking.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<CosineSearch<T>> {
 public:
  static Work work(const CosineSearch<T>& p) { return Slab<T>::work(p, 2.0 * p.size + 40); }

  UAPML_INLINE Algorithm(const CosineSearch<T>& problem, int, Arena& arena)
      : p(problem),
        block_(p.per_task ? 1 : least(kBlock, ceil_div(p.tasks, p.task_blocks))),
        // Lanes across the tasks need no sum across lanes, but need enough tasks to fill them.
        // The two ways round differently, so the choice ignores how the tasks were shared out.
        across_tasks_(!p.per_task && p.tasks >= (p.size < 64 ? 6 : 12) && p.size <= 512),
        chunk_(least(most(kChunkBytes / int(sizeof(T)) / most(p.size, 1) / 48, 1) * 48, 240)),
        transposed_(arena.matrix<T>(across_tasks_ ? p.size : 0, block_)),
        scores_(across_tasks_ ? arena.matrix<T>(chunk_, block_) : arena.matrix<T>(block_, chunk_)),
        task_scale_(arena.vector<T>(block_)),
        top_(arena.vector<T>(block_)),
        scale_(arena.vector<T>(chunk_)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const Slab<T> slab(team, p, item);
    for (int task = slab.first_task; task < slab.end_task; task += block_) {
      const int tasks = least(block_, slab.end_task - task);
      const auto outputs = p.outputs.from(task);
      inverse_norms(team, tasks, outputs, task_scale_);
      if (across_tasks_) team.transpose(tasks, p.size, transposed_, outputs);
      for (Index first = slab.begin; first < slab.end; first += chunk_) {
        const int count = int(least<Index>(chunk_, slab.end - first));
        const auto vectors = p.vectors.from((p.per_task ? task * p.candidates : 0) + first);
        if (across_tasks_) {
          team.product(count, tasks, p.size, scores_, vectors, transposed_, {});
          inverse_norms(team, count, vectors, scale_);
          rank_across_tasks(team, slab, task, tasks, first, count);
        } else {
          team.dots(tasks, count, p.size, scores_, outputs, vectors, {});
          inverse_norms(team, count, vectors, scale_);
          slab.rank(team, task, tasks, first, count, scores_, [&](int i, auto at) {
            return cosine(at.load(scores_[i]), at.load(scale_), at.all(task_scale_[i]));
          });
        }
      }
    }
  }

 private:
  // A chunk of candidates is read twice, the second time from L1.
  static constexpr int kBlock = 64, kChunkBytes = 16 << 10;

  template <class Team>
  UAPML_KERNEL void inverse_norms(Team& team, int rows, Matrix<const T> m, T* out) const {
    team.row_sums(
        rows, p.size, [=](int i, auto at) { return at.load(m[i]) * at.load(m[i]); },
        [=](int i, T square) { out[i] = square; });
    team.columns(rows, [=](auto at) { at.store(out, inverse_norm(at.load(out))); });
  }

  template <class Team>
  UAPML_KERNEL void rank_across_tasks(Team& team, const Slab<T>& slab, int task, int tasks,
                                      Index first, int count) const {
    team.columns(tasks, [&](auto at) {
      auto top = at.all(T(kNanRank));
      for (int j = 0; j < count; ++j) {
        const auto value = cosine(at.load(scores_[j]), at.all(scale_[j]), at.load(task_scale_));
        at.store(scores_[j], value);
        top = value > top ? value : top;
      }
      at.store(top_, top);
    });
    team.rows(tasks, [&](int i) {
      if (!(top_[i] > slab.heap(task + i).threshold())) return;
      slab.offer(task + i, first, count, scores_.data + i, scores_.stride);
    });
  }

  const CosineSearch<T>& p;
  const int block_;
  const bool across_tasks_;
  const int chunk_;
  const Matrix<T> transposed_, scores_;
  T *const task_scale_, *const top_, *const scale_;
};

template <class T>
class Algorithm<MergeRanks<T>> {
 public:
  static Work work(const MergeRanks<T>& p) {
    return {p.tasks, 1, 200.0 * (p.k + double(p.slabs) * p.kept), kUnshared};
  }

  UAPML_INLINE Algorithm(const MergeRanks<T>& problem, int, Arena&) : p(problem) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int task, int) const {
    const Heap<T> best{p.similarity[task], p.index[task], p.k};
    team.once([&] {
      best.clear();
      for (Index i = 0; i < Index(p.slabs) * p.kept; ++i) {
        best.offer(p.scores[task][i], p.indices[task][i]);
      }
      best.sort();
    });
    team.columns(p.k, [&](auto at) {
      const auto score = at.load(best.scores);
      at.store(best.scores, score == T(kNanRank) ? at.all(T(NAN)) : score);
    });
  }

 private:
  const MergeRanks<T>& p;
};

}  // namespace uapml::UAPML_TARGET
