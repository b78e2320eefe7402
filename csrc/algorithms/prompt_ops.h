// sample_prompt and modulated_update: the pieces of posterior.h on their own.
#pragma once

#include "algorithms/posterior.h"

namespace uapml::UAPML_TARGET {

// An item is a run of tasks, long enough to repay preparing the rates.
template <class Problem>
class PromptRows {
 public:
  static Work work(const Problem& p) {
    const double cost = 100.0 * least(p.tasks, kRows) * p.posterior.size;
    return {ceil_div(p.tasks, kRows), 1, cost, 3};
  }

 protected:
  static constexpr int kRows = 64;

  UAPML_INLINE explicit PromptRows(const Problem& problem) : p(problem) {}
  UAPML_KERNEL int rows(int item) const { return least(kRows, p.tasks - item * kRows); }

  const Problem& p;
};

template <class T>
class Algorithm<SampleForward<T>> : public PromptRows<SampleForward<T>> {
 public:
  UAPML_INLINE Algorithm(const SampleForward<T>& p, int, Arena&)
      : PromptRows<SampleForward<T>>(p) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    const int first = item * this->kRows;
    sample(team, p.posterior, p.prior, this->rows(item), p.noise.from(first), p.prompt.from(first),
           p.kl + first);
  }
};

template <class T>
class Algorithm<SampleBackward<T>> : public PromptRows<SampleBackward<T>> {
 public:
  UAPML_INLINE Algorithm(const SampleBackward<T>& p, int, Arena&)
      : PromptRows<SampleBackward<T>>(p) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    team.each(this->rows(item), p.posterior.size, [&](int i, auto at) {
      const int task = item * this->kRows + i;
      const auto bar =
          sample_adjoint(at, p.posterior, p.prior, at.load(p.noise[task]),
                         load_or_zero(at, p.prompt_bar, task), p.kl_bar ? p.kl_bar[task] : T(0));
      if (p.mu_bar) at.store(p.mu_bar[task], bar.mu);
      if (p.rho_bar) at.store(p.rho_bar[task], bar.rho);
      if (p.noise_bar) at.store(p.noise_bar[task], bar.noise);
    });
  }
};

template <class T>
class Algorithm<UpdateForward<T>> : public PromptRows<UpdateForward<T>> {
 public:
  UAPML_INLINE Algorithm(const UpdateForward<T>& p, int, Arena& arena)
      : PromptRows<UpdateForward<T>>(p), rates_(p.posterior, p.rate, arena) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    rates_.prepare(team);
    team.each(this->rows(item), p.posterior.size, [&](int i, auto at) {
      const int task = item * this->kRows + i;
      at.store(p.updated[task], at.load(p.prompt[task]) - rates_(at) * at.load(p.grad[task]));
    });
  }

 private:
  Rates<T> rates_;
};

template <class T>
class Algorithm<UpdateBackward<T>> : public PromptRows<UpdateBackward<T>> {
 public:
  UAPML_INLINE Algorithm(const UpdateBackward<T>& p, int, Arena& arena)
      : PromptRows<UpdateBackward<T>>(p), rates_(p.posterior, p.rate, arena) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    const int first = item * this->kRows, rows = this->rows(item);
    const auto rate_bar = [&](int i, auto at) {
      return -at.load(p.grad[first + i]) * load_or_zero(at, p.updated_bar, first + i);
    };
    rates_.prepare(team);
    team.each(rows, p.posterior.size, [&](int i, auto at) {
      const int task = first + i;
      const auto bar = load_or_zero(at, p.updated_bar, task);
      if (p.prompt_bar) at.store(p.prompt_bar[task], bar);
      if (p.grad_bar) at.store(p.grad_bar[task], -rates_(at) * bar);
      if (p.mu_bar) at.store(p.mu_bar[task], at.all(T(0)));
      if (p.rho_bar) at.store(p.rho_bar[task], rates_.rho_adjoint(at, rate_bar(i, at)));
    });
    if (p.lr_bar) rates_.lr_adjoint(team, rows, rate_bar, p.lr_bar.from(first));
  }

 private:
  Rates<T> rates_;
};

}  // namespace uapml::UAPML_TARGET
