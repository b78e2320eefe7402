// task_search: the support set's probabilities under each stored prompt, ranked as they are made.
//
// Lanes run across a chunk of stored prompts, so no step sums across lanes, and nothing larger than
// a chunk's logits for a few examples is ever held.
#pragma once

#include "algorithms/ranking.h"

namespace uapml::UAPML_TARGET {

template <class T>
double pair_cost(const TaskSearch<T>& p) {
  return double(p.examples) * p.ways * ((p.gate ? p.size : 1.5 * p.features) + 20);
}

template <class T>
UAPML_KERNEL Matrix<T> factors_of(const TaskSearch<T>& p, int task) {
  return p.factors.from(Index(task) * (p.gate ? p.examples : 1) * (p.ways - 1));
}

template <class T>
UAPML_KERNEL Heads<T> heads_of(const TaskSearch<T>& p, int task) {
  return {p.examples,
          p.ways - 1,
          p.gate ? p.size : p.features,
          factors_of(p, task),
          p.support.from(Index(task) * p.examples),
          p.offsets[task],
          p.own[task],
          p.labels ? p.labels[task] : nullptr};
}

// An item is a span of one task's examples.
template <class T>
class Algorithm<PrepareTasks<T>> {
 public:
  static constexpr int kThreads = 256, kBlocksPerProcessor = 2;

  static Work work(const PrepareTasks<T>& p) {
    const double fold = p.gate ? double(p.examples) * p.ways * p.features * p.size : 0;
    return {p.tasks * spans(p), 1, (fold + 8 * pair_cost(p)) / most(spans(p), 1), 8 * p.span};
  }

  UAPML_INLINE Algorithm(const PrepareTasks<T>& problem, int, Arena& arena)
      : p(problem),
        others_(p.ways - 1),
        block_(least(examples_at_a_time(p), p.span)),
        weight_(arena.matrix<T>(others_, p.features)),
        scaled_(arena.matrix<T>(p.gate ? block_ * others_ : 0, p.features)),
        u_(arena.vector<T>(p.gate ? 0 : p.features)),
        logits_(arena.matrix<T>(block_ * others_, 1)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const int task = item / spans(p), begin = item % spans(p) * p.span;
    // The class of the largest bias is the one left out. That of an absent class is hugely
    // negative, and would swamp the others.
    const T* const bias = p.bias[task];
    int pivot = 0;
    for (int c = 1; c < p.ways; ++c) pivot = bias[c] > bias[pivot] ? c : pivot;
    const Matrix<const T> w{p.weight[task], p.features};
    const Matrix<T> factors = factors_of(p, task);
    team.each(others_, p.features, [&](int c, auto at) {
      const auto relative = at.load(w[c + (c >= pivot)]) - at.load(w[pivot]);
      at.store(weight_[c], relative);
      if (!p.gate && begin == 0) at.store(factors[c], relative);
    });

    Heads<T> heads = heads_of(p, task);
    if (!p.gate) {
      heads.factors = weight_;
      team.dots(1, p.features, p.size, {u_, 0}, p.prompt.from(task), p.prompt_weight, {});
    }
    const Matrix<const T> x{p.gate ? p.prompt[task] : u_, 1};
    const int end = least(begin + p.span, p.examples);
    for (int first = begin; first < end; first += block_) {
      const int examples = least(block_, end - first), rows = examples * others_;
      // The gate's logits are linear in the prompt: (W * a) 1 + b + (W * a) Ws s.
      team.row_sums(
          rows, p.gate ? p.features : 0,
          [&](int i, auto at) {
            const auto term =
                at.load(weight_[i % others_]) * at.load(heads.shifts[first + i / others_]);
            at.store(scaled_[i], term);
            return term;
          },
          [&](int i, T sum) {
            const int c = i % others_;
            p.offsets[task][first * others_ + i] = sum + (bias[c + (c >= pivot)] - bias[pivot]);
          });
      if (p.gate) {
        team.product(rows, p.size, p.features, factors.from(first * others_), scaled_,
                     p.prompt_weight, {});
      }
      heads.evaluate(team, !p.gate, first, examples, 1, logits_, x);
      team.each(examples, 1, [&](int i, auto at) {
        probabilities(at, logits_.from(i * others_), heads.real(first + i),
                      p.own[task] + (first + i) * p.ways);
      });
    }
  }

 private:
  UAPML_INLINE static int spans(const PrepareTasks<T>& p) { return ceil_div(p.examples, p.span); }

  template <class At>
  UAPML_KERNEL void probabilities(At at, Matrix<T> logits, bool real, T* out) const {
    auto top = at.all(T(0)), total = top;
    const auto keep = [&](int c, auto term) { at.store(out + c, term), total += term; };
    softmax_terms(
        top, others_, [&](int c) { return at.load(logits[c]); },
        [&](auto term) { keep(others_, term); }, keep);
    for (int c = 0; c < p.ways; ++c) {
      at.store(out + c, real ? at.load(out + c) / total : at.all(T(0)));
    }
  }

  const PrepareTasks<T>& p;
  const int others_;  // the classes but one
  const int block_;   // examples taken at a time
  const Matrix<T> weight_, scaled_;
  T* const u_;
  const Matrix<T> logits_;
};

template <class T>
class Algorithm<TaskSearch<T>> {
  using Columns = PromptColumns<T>;

 public:
  // A thread's 80 sums and their operands fit in the 168 registers that this leaves it.
  static constexpr int kThreads = 128, kBlocksPerProcessor = 3;

  static Work work(const TaskSearch<T>& p) { return Slab<T>::work(p, pair_cost(p)); }

  UAPML_INLINE Algorithm(const TaskSearch<T>& problem, int, Arena& arena)
      : p(problem),
        columns_(p, arena),
        prompts_(Columns::transposed(arena, p.size)),
        u_(Columns::matrix(arena, p.gate ? 0 : p.features)),
        dots_(Columns::matrix(arena, Columns::kTasks)),
        squares_(Columns::matrix(arena, Columns::kTasks)),
        own_scale_(arena.vector<T>(Columns::kTasks)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const Slab<T> slab(team, p, item);
    for (Index first = slab.begin; first < slab.end; first += Columns::kChunk) {
      const int count = int(least<Index>(Columns::kChunk, slab.end - first));
      columns_.transpose(team, count, p.size, prompts_, p.memory.from(first));
      if (!p.gate) columns_.product(team, p.features, count, p.size, u_, p.prompt_weight, prompts_);
      for (int task = slab.first_task; task < slab.end_task; task += Columns::kTasks) {
        const int tasks = least(Columns::kTasks, slab.end_task - task);
        // A single group of tasks keeps its scales from chunk to chunk.
        if (first == slab.begin || slab.end_task - slab.first_task > Columns::kTasks) {
          inverse_norms<Team, T>(team, tasks, p.examples * p.ways, p.own.from(task), own_scale_);
        }
        compare(team, task, tasks, count);
        slab.rank(team, task, tasks, first, count, dots_, [&](int i, auto at) {
          return cosine(at.load(dots_[i]), inverse_norm(at.load(squares_[i])),
                        at.all(own_scale_[i]));
        });
      }
    }
    slab.finish(team);
  }

 private:
  // Leaves each candidate's dot product with a task's own probabilities, and its square.
  template <class Team>
  UAPML_KERNEL void compare(Team& team, int task, int tasks, int count) const {
    team.each(tasks, count, [&](int i, auto at) {
      at.store(dots_[i], at.all(T(0))), at.store(squares_[i], at.all(T(0)));
    });
    const auto heads = [&](int i) { return heads_of(p, task + i); };
    if (p.gate) {
      columns_.template compare<false>(team, tasks, heads, count, prompts_, dots_, squares_);
    } else {
      columns_.template compare<true>(team, tasks, heads, count, u_, dots_, squares_);
    }
  }

  const TaskSearch<T>& p;
  const Columns columns_;
  const Matrix<T> prompts_, u_, dots_, squares_;
  T* const own_scale_;
};

}  // namespace uapml::UAPML_TARGET
