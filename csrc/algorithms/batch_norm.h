// What the two pooling algorithms share.
//
// They add one operation to the team's, which each back end has in its channels.h:
//
//   sweep<Sums>(team, format, columns, m, place, constants, f, done)
//
// It calls `f(place(row), at, constants(at), sums)` over m rows and the given columns, and then
// `done(at, sums)` with the totals of what f added to its array of `Sums` sums. A GPU keeps the
// constants and the sums in registers. Here a choice between values is `where(condition, a, b)`.
//
// `with_format(team, storage, f)` calls f with the format of a problem's large tensors, whose rows
// `read(at, row)` and `write(at, row, value)` move. `Plain<T>` is the format of any other matrix.
// Only what earlier stages wrote may be `read`.
#pragma once

#include "algorithms/algorithm.h"
#ifdef UAPML_ON_CUDA
#include "cuda/channels.h"
#else
#include "cpu/channels.h"
#endif

namespace uapml::UAPML_TARGET {

template <class Format>
UAPML_KERNEL Matrix<typename Format::Stored> stored(Format, void* data, int channels) {
  return {static_cast<typename Format::Stored*>(data), channels};
}

template <class Format>
UAPML_KERNEL Matrix<const typename Format::Stored> stored(Format, const void* data, int channels) {
  return {static_cast<const typename Format::Stored*>(data), channels};
}

template <class V, int Size>
struct Values {
  V at[Size];

  UAPML_KERNEL const V& operator[](int i) const { return at[i]; }
};

template <class V, class... Others>
UAPML_KERNEL Values<V, 1 + sizeof...(Others)> values(V first, Others... others) {
  return {{first, others...}};
}

// Sums over the items are shared out in slabs of columns.
UAPML_INLINE int slabs(int columns) { return ceil_div(columns, kSlab); }
UAPML_INLINE Columns slab(int number, int columns) {
  return {number * kSlab, least((number + 1) * kSlab, columns)};
}

// A sweep that has no use for places and constants.
template <int Sums, class T, class Team, class F, class Done>
UAPML_KERNEL void column_sums(const Channels<T>& channels, Team& team, Columns columns, int m, F f,
                              Done done) {
  channels.template sweep<Sums>(
      team, Plain<T>{}, columns, m, [](int row) { return row; }, [](auto) { return 0; },
      [=](int row, auto at, int, auto sums) { f(row, at, sums); }, done);
}

template <class At, class T, class V>
UAPML_KERNEL void use_statistics(At at, const Norm<T>& norm, V mean, V variance, T correction) {
  at.store(norm.batch_mean, mean);
  at.store(norm.batch_variance, variance * correction);
  at.store(norm.mean, mean);
  at.store(norm.inverse_deviation, T(1) / square_root(variance + norm.epsilon));
}

template <class At, class T>
UAPML_KERNEL void use_running_statistics(At at, const Norm<T>& norm) {
  use_statistics(at, norm, at.load(norm.running_mean), at.load(norm.running_variance), T(1));
}

// Rounding can leave a constant channel's variance just below zero.
template <class At, class T, class V>
UAPML_KERNEL void use_batch_statistics(At at, const Norm<T>& norm, V mean, V variance, T pixels) {
  use_statistics(at, norm, mean, relu(variance), pixels / (pixels - 1));
}

}  // namespace uapml::UAPML_TARGET
