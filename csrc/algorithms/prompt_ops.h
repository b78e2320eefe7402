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
    return {ceil_div(p.tasks, kRows), 1, cost, kUnshared};
  }

 protected:
  static constexpr int kRows = kPromptRows;

  UAPML_INLINE explicit PromptRows(const Problem& problem) : p(problem) {}
  UAPML_KERNEL int rows(int item) const { return least(kRows, p.tasks - item * kRows); }

  const Problem& p;
};

template <class T>
class Algorithm<SampleForward<T>> : public PromptRows<SampleForward<T>> {
 public:
  UAPML_INLINE Algorithm(const SampleForward<T>& p, int, Arena& arena)
      : PromptRows<SampleForward<T>>(p), spare_(arena.matrix<T>(2, p.posterior.size)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    const int first = item * this->kRows;
    sample(team, p.posterior, p.prior, this->rows(item), p.noise.from(first), p.prompt.from(first),
           p.kl + first, spare_);
  }

 private:
  const Matrix<T> spare_;
};

template <class T>
class Algorithm<SampleBackward<T>> : public PromptRows<SampleBackward<T>> {
 public:
  UAPML_INLINE Algorithm(const SampleBackward<T>& p, int, Arena&)
      : PromptRows<SampleBackward<T>>(p) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    team.columns(p.posterior.size, [&](auto at) {
      const auto adjoint = sample_adjoint(at, p.posterior, p.prior);
      auto mu_bar = at.all(T(0)), rho_bar = mu_bar;
      for (int i = 0; i < this->rows(item); ++i) {
        const int task = item * this->kRows + i;
        const auto bar = adjoint(at.load(p.noise[task]), load_or_zero(at, p.prompt_bar, task),
                                 p.kl_bar ? p.kl_bar[task] : T(0));
        mu_bar += bar.mu, rho_bar += bar.rho;
        if (p.noise_bar) at.store(p.noise_bar[task], bar.noise);
      }
      if (p.mu_bar) at.store(p.mu_bar[item], mu_bar);
      if (p.rho_bar) at.store(p.rho_bar[item], rho_bar);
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
      : PromptRows<UpdateBackward<T>>(p),
        rates_(p.posterior, p.rate, arena),
        rate_bar_(arena.vector<T>(p.posterior.size)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    const auto& p = this->p;
    T* const rate_bar = rate_bar_;
    rates_.prepare(team);
    fill(team, 1, p.posterior.size, Matrix<T>{rate_bar, 0}, T(0));
    team.sweep(this->rows(item), p.posterior.size, [&](int i, auto at) {
      const int task = item * this->kRows + i;
      const auto bar = load_or_zero(at, p.updated_bar, task);
      at.store(rate_bar, at.load(rate_bar) - at.load(p.grad[task]) * bar);
      if (p.prompt_bar) at.store(p.prompt_bar[task], bar);
      if (p.grad_bar) at.store(p.grad_bar[task], -rates_(at) * bar);
    });
    team.columns(p.posterior.size, [&](auto at) {
      if (p.mu_bar) at.store(p.mu_bar[item], at.all(T(0)));
      if (p.rho_bar) at.store(p.rho_bar[item], rates_.rho_adjoint(at, at.load(rate_bar)));
    });
    if (p.lr_bar) rates_.lr_adjoint(team, 1, {rate_bar, 0}, p.lr_bar.from(item));
  }

 private:
  Rates<T> rates_;
  T* const rate_bar_;
};

}  // namespace uapml::UAPML_TARGET
