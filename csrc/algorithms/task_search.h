// task_search: the support set's probabilities under each stored prompt, ranked as they are made.
//
// Lanes run across a chunk of stored prompts, so no step sums across lanes, and nothing larger than
// a chunk's logits for a few examples is ever held.
#pragma once

#include "algorithms/ranking.h"

namespace uapml::UAPML_TARGET {

// What a task's own prompt and the stored ones both go through.
template <class T>
class PromptLogits {
 protected:
  static constexpr int kChunk = 64;

  UAPML_INLINE PromptLogits(const TaskSearch<T>& problem, int chunk, Arena& arena)
      : p(problem),
        others(p.ways - 1),
        block(least(most(kLogitRows / most(others, 1), 1), most(p.examples, 1))),
        logits(arena.matrix<T>(Index(block) * others, chunk)),
        prompts_(arena.matrix<T>(p.size, chunk)),
        u_(arena.matrix<T>(p.gate ? 0 : p.features, chunk)) {}

  static double pair_cost(const TaskSearch<T>& p) {
    return double(p.examples) * p.ways * ((p.gate ? p.size : 1.5 * p.features) + 20);
  }

  UAPML_KERNEL int real_examples(int task) const { return int(p.rows[task][0]); }
  UAPML_KERNEL const T* features(int task, int example) const {
    return p.support[Index(task) * p.examples + p.rows[task][1 + example]];
  }
  UAPML_KERNEL Matrix<T> factors(int task, int example) const {
    return p.factors.from((p.gate ? Index(task) * p.examples + example : task) * others);
  }

  template <class Team>
  UAPML_KERNEL void load_prompts(Team& team, int count, Matrix<const T> prompts) const {
    team.transpose(count, p.size, prompts_, prompts);
    if (!p.gate) team.product(p.features, count, p.size, u_, p.prompt_weight, prompts_, {});
  }

  // Fills `logits` for some of a task's examples, under the loaded prompts.
  template <class Team>
  UAPML_KERNEL void compute(Team& team, int task, int first, int examples, int count) const {
    const auto offsets = Operand<T>::in_each_column(p.offsets[task] + Index(first) * others);
    if (p.gate) {
      team.product(examples * others, count, p.size, logits, factors(task, first), prompts_,
                   offsets);
      return;
    }
    for (int i = 0; i < examples; ++i) {
      const Index row = Index(i) * others;
      team.product(others, count, p.features, logits.from(row), factors(task, 0),
                   Rectified<T>{u_, features(task, first + i)}, offsets.from(row, 0));
    }
  }

  // Calls visit(class, term) with the terms of an example's softmax, and returns their sum.
  template <class At, class F>
  UAPML_KERNEL auto softmax_terms(At at, int example, F visit) const {
    const Matrix<T> rows = logits.from(Index(example) * others);
    auto top = at.all(T(0));
    for (int c = 0; c < others; ++c) top = at.load(rows[c]) > top ? at.load(rows[c]) : top;
    auto total = exponential(-top);
    visit(others, total);
    for (int c = 0; c < others; ++c) {
      const auto term = exponential(at.load(rows[c]) - top);
      visit(c, term);
      total += term;
    }
    return total;
  }

  const TaskSearch<T>& p;
  const int others;  // the classes but one
  const int block;   // examples taken at a time
  const Matrix<T> logits;

 private:
  static constexpr int kLogitRows = 24;  // few enough to stay in L1

  const Matrix<T> prompts_, u_;
};

template <class T>
class Algorithm<PrepareTasks<T>> : PromptLogits<T> {
  using Base = PromptLogits<T>;
  using Base::others, Base::p;

 public:
  static Work work(const PrepareTasks<T>& p) {
    const double fold = p.gate ? double(p.examples) * p.ways * p.features * p.size : 0;
    return {p.tasks, 1, fold + 8 * Base::pair_cost(p), 8 * p.examples};
  }

  UAPML_INLINE Algorithm(const PrepareTasks<T>& problem, int, Arena& arena)
      : Base(problem, 1, arena),
        weight_(arena.matrix<T>(p.gate ? others : 0, p.features)),
        scaled_(arena.matrix<T>(p.gate ? Index(this->block) * others : 0, p.features)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int task, int) const {
    team.once([&] {
      Index* const rows = p.rows[task];
      int count = 0;
      for (int row = 0; row < p.examples; ++row) {
        if (!p.labels || p.labels[task][row] != kPadding) rows[++count] = row;
      }
      rows[0] = count;
    });
    // The class of the largest bias is the one left out. That of an absent class is hugely
    // negative, and would swamp the others.
    const T* const bias = p.bias[task];
    int pivot = 0;
    for (int c = 1; c < p.ways; ++c) pivot = bias[c] > bias[pivot] ? c : pivot;
    const Matrix<const T> w{p.weight[task], p.features};
    const Matrix<T> relative = p.gate ? weight_ : this->factors(task, 0);
    team.each(others, p.features, [&](int c, auto at) {
      at.store(relative[c], at.load(w[c + (c >= pivot)]) - at.load(w[pivot]));
    });

    this->load_prompts(team, 1, p.prompt.from(task));
    const int real = this->real_examples(task);
    for (int first = 0; first < real; first += this->block) {
      const int examples = least(this->block, real - first);
      // The gate's logits are linear in the prompt: (W * a) 1 + b + (W * a) Ws s.
      team.row_sums(
          examples * others, p.gate ? p.features : 0,
          [&](int i, auto at) {
            const auto term =
                at.load(weight_[i % others]) * at.load(this->features(task, first + i / others));
            at.store(scaled_[i], term);
            return term;
          },
          [&](int i, T sum) {
            const int c = i % others;
            p.offsets[task][Index(first) * others + i] =
                sum + (bias[c + (c >= pivot)] - bias[pivot]);
          });
      if (p.gate) {
        team.product(examples * others, p.size, p.features, this->factors(task, first), scaled_,
                     p.prompt_weight, {});
      }
      this->compute(team, task, first, examples, 1);
      team.each(examples, 1, [&](int i, auto at) {
        T* const own = p.own[task] + Index(first + i) * p.ways;
        const auto total = this->softmax_terms(at, i, [&](int c, auto x) { at.store(own + c, x); });
        for (int c = 0; c < p.ways; ++c) at.store(own + c, at.load(own + c) / total);
      });
    }
    team.row_sums(
        1, real * p.ways, [&](int, auto at) { return at.load(p.own[task]) * at.load(p.own[task]); },
        [&](int, T square) { *p.own_scale[task] = square; });
    T* const scale = p.own_scale[task];
    team.columns(1, [=](auto at) { at.store(scale, inverse_norm(at.load(scale))); });
  }

 private:
  const Matrix<T> weight_, scaled_;
};

template <class T>
class Algorithm<TaskSearch<T>> : PromptLogits<T> {
  using Base = PromptLogits<T>;
  using Base::kChunk, Base::p;

 public:
  static Work work(const TaskSearch<T>& p) { return Slab<T>::work(p, Base::pair_cost(p)); }

  UAPML_INLINE Algorithm(const TaskSearch<T>& problem, int, Arena& arena)
      : Base(problem, kChunk, arena), sums_(arena.matrix<T>(2, kChunk)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const Slab<T> slab(team, p, item);
    for (Index first = slab.begin; first < slab.end; first += kChunk) {
      const int count = int(least<Index>(kChunk, slab.end - first));
      this->load_prompts(team, count, p.memory.from(first));
      for (int task = slab.first_task; task < slab.end_task; ++task) {
        compare(team, task, count);
        slab.rank(team, task, 1, first, count, sums_, [&](int, auto at) {
          return cosine(at.load(sums_[0]), inverse_norm(at.load(sums_[1])),
                        at.all(*p.own_scale[task]));
        });
      }
    }
  }

 private:
  // Leaves each candidate's dot product with the task's own probabilities, and its square.
  template <class Team>
  UAPML_KERNEL void compare(Team& team, int task, int count) const {
    fill(team, 2, count, sums_, T(0));
    const int real = this->real_examples(task);
    for (int first = 0; first < real; first += this->block) {
      const int examples = least(this->block, real - first);
      this->compute(team, task, first, examples, count);
      team.sweep(examples, count, [&](int i, auto at) {
        const T* const own = p.own[task] + Index(first + i) * p.ways;
        auto dot = at.all(T(0)), square = dot;
        const auto inverse = 1 / this->softmax_terms(at, i, [&](int c, auto term) {
          dot += term * own[c];
          square += term * term;
        });
        at.store(sums_[0], at.load(sums_[0]) + dot * inverse);
        at.store(sums_[1], at.load(sums_[1]) + square * inverse * inverse);
      });
    }
  }

  const Matrix<T> sums_;
};

}  // namespace uapml::UAPML_TARGET
