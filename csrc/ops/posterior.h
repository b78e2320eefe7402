// The launchers of sample_prompt and modulated_update.
//
// Like every launcher, a forward one reads the fields of its op's call in Python's reference/
// folder, and then its outputs. A backward one reads the same fields, the tape if there is one, the
// outputs' gradients, and a tensor or None for the gradient of each field that is a tensor.
#pragma once

#include <cmath>

#include "ops/gradients.h"

namespace uapml {

template <class T>
Rate<T> read_rate(const Call& call, const Argument& tensor, double value, int dimensions = 1) {
  const bool per_dimension = tensor && tensor.size != 1;
  return {call.optional<const T>(tensor, 1, per_dimension ? dimensions : 1).data, T(value),
          per_dimension};
}

template <class T>
PromptRate<T> read_modulation(Call& call, Rate<T> lr) {
  const auto modulation = Modulation(call.choice({"none", "soft", "hard"}));
  const Argument& gamma = call.next();
  return {lr, modulation, !gamma, T(gamma.number)};
}

template <class T>
Prior<T> read_prior(Call& call) {
  const double weight = call.number();
  Prior<T> prior;
  for (int i = 0; i < 2; ++i) {
    const double width = call.number();
    prior.offset[i] = T(std::log((i ? 1 - weight : weight) / width));
    prior.precision[i] = T(1 / (width * width));
  }
  return prior;
}

template <class T>
Posterior<T> read_posterior(const Call& call, const Argument& mu, const Argument& rho, int size) {
  return {size, call.matrix<const T>(mu, 1, size).data, call.matrix<const T>(rho, 1, size).data};
}

template <class T>
void launch_sample(Call& call, bool backward) {
  const Argument &mu = call.next(), &rho = call.next(), &noise = call.next();
  const int B = call.extent(noise, -2, "tasks"), P = call.extent(noise, -1, "dimensions");
  const Sample<T> sample{B, read_posterior<T>(call, mu, rho, P), read_prior<T>(call),
                         call.matrix<const T>(noise, B, P)};
  if (!backward) {
    return run_on_device(SampleForward<T>{sample, call.matrix<T>(call.next(), B, P),
                                          call.matrix<T>(call.next(), B, 1).data},
                         call.context);
  }
  SampleBackward<T> p{sample, call.optional<const T>(call.next(), B, P),
                      call.optional<const T>(call.next(), B, 1).data};
  Gradients<T> gradients(call, ceil_div(B, kPromptRows));
  gradients.take(p.mu_bar, mu, P);
  gradients.take(p.rho_bar, rho, P);
  p.noise_bar = call.optional<T>(call.next(), B, P);
  gradients.run(p);
}

template <class T>
void launch_update(Call& call, bool backward) {
  const Argument &prompt = call.next(), &grad = call.next(), &mu = call.next(), &rho = call.next();
  const Argument& lr = call.next();
  const int B = prompt.dimensions > 1 ? call.extent(prompt, -2, "tasks") : 1;
  const int P = call.extent(prompt, -1, "dimensions");
  const Update<T> update{B, read_posterior<T>(call, mu, rho, P),
                         read_modulation(call, read_rate<T>(call, lr, call.number(), P)),
                         call.matrix<const T>(prompt, B, P), call.matrix<const T>(grad, B, P)};
  if (!backward) {
    return run_on_device(UpdateForward<T>{update, call.matrix<T>(call.next(), B, P)}, call.context);
  }
  UpdateBackward<T> p{update, call.optional<const T>(call.next(), B, P)};
  Gradients<T> gradients(call, ceil_div(B, kPromptRows));
  p.prompt_bar = call.optional<T>(call.next(), B, P);
  p.grad_bar = call.optional<T>(call.next(), B, P);
  gradients.take(p.mu_bar, mu, P);
  gradients.take(p.rho_bar, rho, P);
  gradients.take(p.lr_bar, lr, lr.size);
  gradients.run(p);
}

}  // namespace uapml
