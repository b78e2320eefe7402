// A team of CPU threads, usually of one. algorithms/algorithm.h describes its operations.
#pragma once

#include "cpu/elementary.h"
#include "cpu/products.h"
#include "cpu/threads.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Team {
 public:
  explicit Team(const cpu::Member& member) : member_(member) {}

  template <class F>
  void once(F f) {
    if (member_.rank == 0) f();
    sync();
  }

  template <class F>
  void rows(int m, F f) {
    const Range own = share(m, 1);
    for (int i = own.begin; i < own.end; ++i) f(i);
    sync();
  }

  template <class F>
  __attribute__((flatten)) void columns(int n, F f) {
    const Range own = share(n, kLine);
    for_lanes<T>(own.begin, own.end, f);
    sync();
  }

  template <class F>
  __attribute__((flatten, noinline)) void sweep(int m, int n, F f) {
    const Range own = share(n, kLine);
    for (int i = 0; i < m; ++i) for_lanes<T>(own.begin, own.end, [&](auto at) { f(i, at); });
    sync();
  }

  // Sharing by columns here too keeps each part of a matrix in one core's cache.
  template <class F>
  void each(int m, int n, F f) {
    sweep(m, n, f);
  }

  template <class F>
  void assign(int m, int n, Matrix<T> out, F f) {
    sweep(m, n, [=](int i, auto at) { at.store(out[i], f(i, at)); });
  }

  template <class F>
  void add_rows(int m, int n, T* sums, F f) {
    sweep(m, n, [=](int i, auto at) { at.store(sums, f(i, at) + at.load(sums)); });
  }

  template <class F, class Done>
  __attribute__((flatten)) void row_sums(int m, int n, F f, Done done) {
    const Range own = share(m, 1);
    for (int i = own.begin; i < own.end; ++i) {
      // Three sums take turns, so that an addition need not wait for the one before.
      Vector<T> a{}, b{}, c{};
      for_lanes<T>(0, n, [&](auto at) {
        const Vector<T> sum = a + at.keep(f(i, at));
        a = b, b = c, c = sum;
      });
      done(i, sum_lanes(a + b + c));
    }
    sync();
  }

  void product(int m, int n, int k, Matrix<T> out, Operand<T> a, Matrix<const T> b,
               Operand<T> start) {
    multiply(m, n, k, out, a, b, start);
  }
  void product(int m, int n, int k, Matrix<T> out, Operand<T> a, Rectified<T> b, Operand<T> start) {
    multiply(m, n, k, out, a, b, start);
  }

  void transpose(int m, int n, Matrix<T> to, Matrix<const T> from) {
    const Range own = share(m, kLine);
    UAPML_TARGET::transpose(own.begin, own.end, n, to, from);
    sync();
  }

  void dots(int m, int n, int k, Matrix<T> out, Matrix<const T> a, Matrix<const T> b,
            Operand<T> start) {
    const Range own = share(most(m, n), 4);
    if (m <= n) {
      UAPML_TARGET::dots<T>(m, own.begin, own.end, k, {out.data, out.stride, 1}, a, b, start);
    } else {
      UAPML_TARGET::dots<T>(n, own.begin, own.end, k, {out.data, 1, out.stride}, b, a,
                            start.transposed());
    }
    sync();
  }

 private:
  static constexpr int kLine = cpu::kCacheLine / sizeof(T);

  struct Range {
    int begin, end;
  };

  template <class Right>
  void multiply(int m, int n, int k, Matrix<T> out, Operand<T> a, Right b, Operand<T> start) {
    const Range own = share(n, kLine);
    UAPML_TARGET::product(m, own.begin, own.end, k, out, a, b, start);
    sync();
  }

  // This member's part of [0, n), cut at multiples of `unit`.
  Range share(int n, int unit) const {
    if (member_.size == 1) return {0, n};
    const Index units = ceil_div(n, unit);
    const auto cut = [&](int rank) { return least(n, int(units * rank / member_.size) * unit); };
    return {cut(member_.rank), cut(member_.rank + 1)};
  }

  void sync() {
    if (member_.size > 1) cpu::wait_for_team(member_);
  }

  const cpu::Member member_;
};

}  // namespace uapml::UAPML_TARGET
