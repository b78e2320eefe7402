// From a prompt to the probabilities of a task's examples, for task_search.
// A back end includes its softmax.h before this.
#pragma once

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

// The logits of some examples as a function of a column x, relative to the last class. For the gate
// they are `offsets + factors x`, with factors for each example. For the shift they are
// `offsets + factors relu(x + shifts)`, with factors that the examples share.
template <class T>
struct Heads {
  int examples, others, depth;  // others: the classes but the last
  Matrix<const T> factors, shifts;
  const T *offsets, *own;  // own: the probabilities to compare with, the last class's included
  const Index* labels;

  UAPML_KERNEL bool real(int example) const { return !labels || labels[example] != kPadding; }
  UAPML_KERNEL const T* own_of(int example) const { return own + Index(example) * (others + 1); }

  // Writes the logits of `count` examples from `first` on.
  template <class Team>
  UAPML_KERNEL void evaluate(Team& team, bool shifted, int first, int count, int columns,
                             Matrix<T> logits, Matrix<const T> x) const {
    const auto start = Operand<T>::in_each_column(offsets + Index(first) * others);
    if (!shifted) {
      team.product(count * others, columns, depth, logits, factors.from(Index(first) * others), x,
                   start);
      return;
    }
    for (int i = 0; i < count; ++i) {
      const Index row = Index(i) * others;
      team.product(others, columns, depth, logits.from(row), factors,
                   Rectified<T>{x, shifts[first + i]}, start.from(row, 0));
    }
  }
};

// So many that their logits stay in L1.
template <class T>
UAPML_INLINE int examples_at_a_time(const TaskSearch<T>& p) {
  return least(most(24 / most(p.ways - 1, 1), 1), most(p.examples, 1));
}

// Raises `top` to the largest logit, and calls visit(class, exp(logit - top)). Before that, it
// gives rescale() the factor that brings earlier terms to the new top.
template <class V, class Logit, class Rescale, class Visit>
UAPML_KERNEL void softmax_terms(V& top, int classes, Logit logit, Rescale rescale, Visit visit) {
  const V before = top;
  for (int c = 0; c < classes; ++c) top = larger(logit(c), top);
  rescale(softmax_term(before - top));
  for (int c = 0; c < classes; ++c) visit(c, softmax_term(logit(c) - top));
}

// An example's probabilities times the task's own, and times themselves. It starts with the last
// class, whose logit is zero, and takes the others in any number of parts.
template <class V>
class Agreement {
 public:
  Agreement() = default;
  UAPML_KERNEL explicit Agreement(V own) : top_{}, total_(V{} + 1), dot_(own), square_(total_) {}

  template <class Logit, class Own>
  UAPML_KERNEL void add(int classes, Logit logit, Own own) {
    softmax_terms(
        top_, classes, logit,
        [&](V factor) { total_ *= factor, dot_ *= factor, square_ *= factor * factor; },
        [&](int c, V term) { total_ += term, dot_ += term * own(c), square_ += term * term; });
  }

  UAPML_KERNEL void add_to(V& dot, V& square) const {
    const V inverse = softmax_scale(total_);
    dot += dot_ * inverse;
    square += square_ * inverse * inverse;
  }

 private:
  V top_, total_, dot_, square_;
};

}  // namespace uapml::UAPML_TARGET
