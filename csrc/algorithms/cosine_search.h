// cosine_search, and the merge of the slabs' lists that ends both searches.
#pragma once

#include "algorithms/ranking.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<CosineSearch<T>> {
 public:
  static constexpr int kThreads = 128, kBlocksPerProcessor = 16 / sizeof(T);

  static Work work(const CosineSearch<T>& p) { return Slab<T>::work(p, 2.0 * p.size + 40); }

  UAPML_INLINE Algorithm(const CosineSearch<T>& problem, int, Arena& arena)
      : p(problem),
        dots_(p, arena),
        block_(dots_.block),
        chunk_(dots_.chunk),
        // Lanes across the tasks need no sum across lanes, but need enough tasks to fill them.
        // The two ways round differently, so the choice ignores how the tasks were shared out.
        across_tasks_(kCanRunAcrossTasks && !p.per_task && p.tasks >= (p.size < 64 ? 6 : 12) &&
                      p.size <= 512),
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
      inverse_norms(team, tasks, p.size, outputs, task_scale_);
      if (across_tasks_) team.transpose(tasks, p.size, transposed_, outputs);
      for (Index first = slab.begin; first < slab.end; first += chunk_) {
        const int count = int(least<Index>(chunk_, slab.end - first));
        const auto vectors = p.vectors.from((p.per_task ? task * p.candidates : 0) + first);
        if constexpr (kCanRunAcrossTasks) {
          if (across_tasks_) {
            team.product(count, tasks, p.size, scores_, vectors, transposed_, {});
            inverse_norms(team, count, p.size, vectors, scale_);
            rank_across_tasks(team, slab, task, tasks, first, count);
            continue;
          }
        }
        dots_.multiply(team, tasks, count, scores_, outputs, vectors, scale_);
        invert_squares(team, count, scale_);
        slab.rank(team, task, tasks, first, count, scores_, [&](int i, auto at) {
          return cosine(at.load(scores_[i]), at.load(scale_), at.all(task_scale_[i]));
        });
      }
    }
    slab.finish(team);
  }

 private:
  static constexpr bool kCanRunAcrossTasks = CandidateDots<T>::kCanRunAcrossTasks;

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
      const Shortlist<T> list = slab.list(task + i);
      if (top_[i] > list.threshold()) list.offer(first, count, scores_.data + i, scores_.stride);
    });
  }

  const CosineSearch<T>& p;
  const CandidateDots<T> dots_;
  const int block_, chunk_;
  const bool across_tasks_;
  const Matrix<T> transposed_, scores_;
  T *const task_scale_, *const top_, *const scale_;
};

template <class T>
class Algorithm<MergeRanks<T>> {
 public:
  static constexpr int kThreads = 1024, kBlocksPerProcessor = 1;

  static Work work(const MergeRanks<T>& p) {
    return {p.tasks, 1, (20.0 + 8 * p.slabs) * p.k, kUnshared, p.slabs};
  }

  UAPML_INLINE Algorithm(const MergeRanks<T>& problem, int, Arena& arena)
      : p(problem),
        scores_(arena.vector<T>(p.slabs)),
        indices_(arena.vector<Index>(p.slabs)),
        taken_(arena.vector<int>(p.slabs)) {}

  // The slabs are in the candidates' order, so a tie goes to the first.
  template <class Team>
  UAPML_KERNEL void run(Team& team, int task, int) const {
    const auto advance = [&](int slab, int taken) {
      const Index place = Index(slab) * p.kept + taken;
      const T score = taken < p.kept ? p.scores[task][place] : -T(INFINITY);
      const Index index = taken < p.kept ? p.indices[task][place] : -1;
      scores_[slab] = score, indices_[slab] = index, taken_[slab] = taken;
    };
    team.rows(p.slabs, [&](int slab) { advance(slab, 0); });
    for (int place = 0; place < p.k; ++place) {
      with_largest(team, p.slabs, scores_, [&](int slab) {
        p.similarity[task][place] = scores_[slab] == T(kNanRank) ? T(NAN) : scores_[slab];
        p.index[task][place] = indices_[slab];
        advance(slab, taken_[slab] + 1);
      });
    }
  }

 private:
  const MergeRanks<T>& p;
  // The best that is left of each slab's list.
  T* const scores_;
  Index* const indices_;
  int* const taken_;
};

}  // namespace uapml::UAPML_TARGET
