// A thread block, or several, as a team. algorithms/algorithm.h describes its operations.
//
// `Block` supplies kSpans (whether it may be several), rank(), size(), which is a power of two,
// sync(), sync_warp() and exchange(value, mask), which swaps a value with the warp's lane `lane ^
// mask`. The tests supply one made of host threads. Every thread of a warp reaches every exchange,
// and sums are never atomic, so results repeat bit for bit.
#pragma once

#include "cuda/products.h"

#define UAPML_ON_CUDA  // for an algorithm that includes operations of each back end's own

namespace uapml::UAPML_TARGET {

template <class T, class Block>
class Team {
 public:
  // `spare` has room for a number from each thread.
  UAPML_KERNEL Team(Block block, T* spare) : block_(block), spare_(spare) {}

  // For operations that an algorithm's own header adds.
  UAPML_KERNEL Block block() const { return block_; }

  template <class F>
  UAPML_KERNEL void once(F f) {
    if (block_.rank() == 0) f();
    block_.sync();
  }

  template <class F>
  UAPML_KERNEL void rows(int m, F f) {
    UAPML_UNROLL_BY(1) for (int i = block_.rank(); i < m; i += block_.size()) f(i);
    block_.sync();
  }

  template <class F>
  UAPML_KERNEL void columns(int n, F f) {
    rows(n, [&](int j) { f(Lane<T>{j}); });
  }

  template <class F>
  UAPML_KERNEL void sweep(int m, int n, F f) {
    columns(n, [&](Lane<T> at) {
      for (int i = 0; i < m; ++i) f(i, at);
    });
  }

  template <class F>
  UAPML_KERNEL void each(int m, int n, F f) {
    if (m == 1) return columns(n, [&](Lane<T> at) { f(0, at); });
    share(n).each(m, n, [&](int i, int j) { f(i, Lane<T>{j}); });
    block_.sync();
  }

  // A thread reads several rows before it writes any, and so waits for global memory less often.
  template <class F>
  UAPML_KERNEL void assign(int m, int n, Matrix<T> out, F f) {
    if (m == 1) return columns(n, [&](Lane<T> at) { at.store(out[0], f(0, at)); });
    constexpr int kAhead = 4;
    Share own = share(n);
    const int step = own.row_step;
    own.row_step *= kAhead;
    own.each(m, n, [&](int i, int j) {
      T values[kAhead];
      UAPML_UNROLL for (int r = 0; r < kAhead; ++r) {
        values[r] = i + r * step < m ? f(i + r * step, Lane<T>{j}) : T(0);
      }
      UAPML_UNROLL for (int r = 0; r < kAhead; ++r) {
        if (i + r * step < m) out[i + r * step][j] = values[r];
      }
    });
    block_.sync();
  }

  template <class F>
  UAPML_KERNEL void add_rows(int m, int n, T* sums, F f) {
    const auto partial = [&](int, int j, int begin, int end) {
      T sum = 0;
      UAPML_UNROLL_BY(2) for (int i = begin; i < end; ++i) sum += f(i, Lane<T>{j});
      return sum;
    };
    sum_cells<0>(block_, spare_, 1, n, m, 1, partial, [&](int, int j, T sum) { sums[j] += sum; });
  }

  template <class F, class Done>
  UAPML_KERNEL void row_sums(int m, int n, F f, Done done) {
    const int lane = block_.rank() & (kWarp - 1), warps = block_.size() >> kWarpBits;
    UAPML_UNROLL_BY(1) for (int i = block_.rank() >> kWarpBits; i < m; i += warps) {
      T sum = 0;
      UAPML_UNROLL_BY(1) for (int j = lane; j < n; j += kWarp) sum += f(i, Lane<T>{j});
      UAPML_UNROLL for (int mask = 1; mask < kWarp; mask *= 2) sum += block_.exchange(sum, mask);
      block_.sync_warp();  // `done` may read what the other lanes stored
      if (lane == 0) done(i, sum);
    }
    block_.sync();
  }

  UAPML_KERNEL void product(int m, int n, int k, Matrix<T> out, Operand<T> a, Matrix<const T> b,
                            Operand<T> start) {
    multiply(block_, spare_, m, n, k, {out, start}, a, b, [](T value, int) { return value; });
  }

  UAPML_KERNEL void product(int m, int n, int k, Matrix<T> out, Operand<T> a, Rectified<T> b,
                            Operand<T> start) {
    multiply(block_, spare_, m, n, k, {out, start}, a, b.m,
             [b](T value, int l) { return relu(value + b.shift[l]); });
  }

  UAPML_KERNEL void transpose(int m, int n, Matrix<T> to, Matrix<const T> from) {
    each(m, n, [=](int i, Lane<T> at) { to[at.column][i] = at.load(from[i]); });
  }

  UAPML_KERNEL void dots(int m, int n, int k, Matrix<T> out, Matrix<const T> a, Matrix<const T> b,
                         Operand<T> start) {
    if (m == 1) return dot_tiles<1, 8, 3>(block_, spare_, m, n, k, {out, start}, a, b);
    dot_tiles<kTileRows, kTileRows, 5>(block_, spare_, m, n, k, {out, start}, a, b);
  }

 private:
  UAPML_KERNEL Share share(int n) const { return {block_.rank(), bits_for(block_.size()), n}; }

  Block block_;
  T* spare_;
};

}  // namespace uapml::UAPML_TARGET
