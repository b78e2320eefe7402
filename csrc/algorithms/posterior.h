// The meta-prompt's sample, KL term and modulated rates, and their adjoints.
#pragma once

#include <cfloat>

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

// log(1 + exp(x)), accurate in both tails.
template <class V>
UAPML_KERNEL V softplus(V x) {
  const V small = exponential(x < 0 ? x : -x), sum = 1 + small;
  return (x < 0 ? V{} : x) + (logarithm(sum) + (small - (sum - 1)) / sum);
}

template <class V>
UAPML_KERNEL V sigmoid(V x) {
  const V small = exponential(x < 0 ? x : -x);
  return (x < 0 ? small : V{} + 1) / (1 + small);
}

// Below this rho, log(sigma) is rho itself, and sigma may underflow.
constexpr int kTail = -40;

// Writes mu + sigma * noise to each row of `prompt`, and log q - log p at it to `kl`. It needs two
// `spare` rows.
template <class Team, class T>
UAPML_KERNEL void sample(Team& team, const Posterior<T>& q, const Prior<T>& prior, int rows,
                         Matrix<const T> noise, Matrix<T> prompt, T* kl, Matrix<T> spare) {
  T *const sigma = spare[0], *const log_sigma = spare[1];
  team.columns(q.size, [&](auto at) {
    const auto rho = at.load(q.rho), value = softplus(rho);
    at.store(sigma, value);
    at.store(log_sigma, rho < T(kTail) ? rho : logarithm(value));
  });
  team.row_sums(
      rows, q.size,
      [&](int i, auto at) {
        const auto e = at.load(noise[i]), s = at.load(q.mu) + at.load(sigma) * e;
        at.store(prompt[i], s);
        const auto first = prior.offset[0] - prior.precision[0] * s * s / 2;
        const auto second = prior.offset[1] - prior.precision[1] * s * s / 2;
        const auto log_p = (first < second ? second : first) +
                           softplus(first < second ? first - second : second - first);
        return -at.load(log_sigma) - e * e / 2 - log_p;
      },
      [&](int i, T sum) { kl[i] = sum; });
}

template <class V>
struct SampleAdjoint {
  V mu, rho, noise;
};

// For some columns, a function from one task's noise, s_bar and kl_bar to its SampleAdjoint.
template <class T, class At>
UAPML_KERNEL auto sample_adjoint(At at, const Posterior<T>& q, Prior<T> prior) {
  using V = decltype(at.load(q.rho));
  const V mu = at.load(q.mu), rho = at.load(q.rho), sigma = softplus(rho), slope = sigmoid(rho);
  const V log_slope = rho < T(kTail) ? at.all(T(1)) : slope / sigma;
  return [=](V e, V s_bar, T kl_bar) {
    const V s = mu + sigma * e;
    const T gap = prior.precision[0] - prior.precision[1];
    const V first_share = sigmoid((prior.offset[0] - prior.offset[1]) - gap * s * s / 2);
    s_bar +=
        kl_bar * s * (first_share * prior.precision[0] + (1 - first_share) * prior.precision[1]);
    return SampleAdjoint<V>{s_bar, s_bar * e * slope - kl_bar * log_slope,
                            s_bar * sigma - kl_bar * e};
  };
}

// The prompt's rate in each dimension: lr times a factor that is 1, Eq. 9's or Eq. 10's.
template <class T>
class Rates {
 public:
  UAPML_INLINE Rates(const Posterior<T>& posterior, const PromptRate<T>& rate, Arena& arena)
      : q_(posterior),
        rate_(rate),
        factor_(arena.vector<T>(posterior.size)),
        signal_(arena.vector<T>(posterior.size)) {}

  template <class Team>
  UAPML_KERNEL void prepare(Team& team) const {
    const T tiny = sizeof(T) == sizeof(float) ? FLT_MIN : DBL_MIN;
    team.columns(q_.size, [&](auto at) {
      if (rate_.modulation == Modulation::none) return at.store(factor_, at.all(T(1)));
      const auto sigma = softplus(at.load(q_.rho));
      if (rate_.modulation == Modulation::soft) return at.store(factor_, sigma);
      const auto mu = at.load(q_.mu);
      at.store(signal_, (mu < 0 ? -mu : mu) / (sigma < tiny ? at.all(tiny) : sigma));
    });
    if (rate_.modulation != Modulation::hard) return;
    team.row_sums(
        q_.size, rate_.by_rank ? q_.size : 0,
        [&](int i, auto at) {
          const auto other = at.load(signal_), one = at.all(T(1)), zero = at.all(T(0));
          const auto on_tie = at.index() < T(i) ? one : zero;
          return other < signal_[i] ? one : other == signal_[i] ? on_tie : zero;
        },
        [&](int i, T rank) {
          const T own = signal_[i];
          const bool adapts = rate_.by_rank ? rank < T(q_.size / 2) : own < rate_.gamma;
          factor_[i] = own == own ? T(adapts) : own;
        });
  }

  template <class At>
  UAPML_KERNEL auto operator()(At at) const {
    return lr(at) * at.load(factor_);
  }

  // What the rates' gradient adds to rho's.
  template <class At, class V>
  UAPML_KERNEL V rho_adjoint(At at, V rate_bar) const {
    if (rate_.modulation != Modulation::soft) return V{};
    return rate_bar * lr(at) * sigmoid(at.load(q_.rho));
  }

  // Writes lr's gradient for each row of the rates' gradient.
  template <class Team>
  UAPML_KERNEL void lr_adjoint(Team& team, int rows, Matrix<T> rate_bar, Matrix<T> lr_bar) const {
    team.row_sums(
        rows, q_.size,
        [&](int i, auto at) {
          const auto term = at.load(rate_bar[i]) * at.load(factor_);
          if (rate_.lr.per_dimension) at.store(lr_bar[i], term);
          return term;
        },
        [&](int i, T sum) {
          if (!rate_.lr.per_dimension) *lr_bar[i] = sum;
        });
  }

 private:
  template <class At>
  UAPML_KERNEL auto lr(At at) const {
    return rate_.lr.per_dimension ? at.load(rate_.lr.data) : at.all(rate_.lr.scalar());
  }

  const Posterior<T>& q_;
  const PromptRate<T>& rate_;
  T *factor_, *signal_;
};

}  // namespace uapml::UAPML_TARGET
