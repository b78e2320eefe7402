// The problems that concern the meta-prompt alone. A null pointer is an absent tensor.
#pragma once

#include "core/views.h"

namespace uapml {

// The tasks in one item of the problems below.
constexpr int kPromptRows = 64;

enum class Modulation { none, soft, hard };

// One number, or one for each dimension, given by value or in a tensor.
template <class T>
struct Rate {
  const T* data;
  T value;
  bool per_dimension;

  UAPML_INLINE T scalar() const { return data ? *data : value; }
};

template <class T>
struct Posterior {
  int size;
  const T *mu, *rho;
};

// Two zero-mean Gaussians. Each has the log density `offset - precision * s^2 / 2`, less a
// constant.
template <class T>
struct Prior {
  T offset[2], precision[2];
};

template <class T>
struct PromptRate {
  Rate<T> lr;
  Modulation modulation;
  bool by_rank;  // "hard" adapts the lower half, instead of what lies below gamma
  T gamma;
};

template <class T>
struct Sample {
  int tasks;
  Posterior<T> posterior;
  Prior<T> prior;
  Matrix<const T> noise;
};

template <class T>
struct SampleForward : Sample<T> {
  Matrix<T> prompt;
  T* kl;
};

// The gradient of a parameter that tasks share has a row for each item, which SumTasks adds up.
template <class T>
struct SampleBackward : Sample<T> {
  Matrix<const T> prompt_bar;
  const T* kl_bar;
  Matrix<T> mu_bar, rho_bar, noise_bar;
};

template <class T>
struct Update {
  int tasks;
  Posterior<T> posterior;
  PromptRate<T> rate;
  Matrix<const T> prompt, grad;
};

template <class T>
struct UpdateForward : Update<T> {
  Matrix<T> updated;
};

template <class T>
struct UpdateBackward : Update<T> {
  Matrix<const T> updated_bar;
  Matrix<T> prompt_bar, grad_bar, mu_bar, rho_bar, lr_bar;
};

}  // namespace uapml
