// Builds a call from seeded data, runs it on a back end, and collects what it wrote.
#pragma once

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>

#include "ops/call.h"

namespace uapml {

using Shape = std::vector<Index>;
using Arguments = std::vector<Argument>;

template <class T>
class Scenario final : public Context {
 public:
  explicit Scenario(bool on_cuda) { device = on_cuda ? 0 : -1; }
  ~Scenario() {
    for (void* block : memory_) std::free(block);
  }

  // Every block has its exact size for AddressSanitizer, and starts as NaN to show a stale read.
  void* allocate(Index bytes) override {
    void* block = nullptr;
    if (bytes == 0 || posix_memalign(&block, 64, bytes)) return nullptr;
    return memory_.emplace_back(std::memset(block, 0xff, bytes));
  }

  template <class U = T>
  Argument empty(const Shape& shape) {
    Index size = 1;
    for (const Index extent : shape) size *= extent;
    const Shape& kept = shapes_.emplace_back(shape);
    return {Argument::kind_of<U>(), 0,   {}, allocate(size * sizeof(U)), kept.data(),
            int(kept.size()),       size};
  }

  Argument normal(const Shape& shape, double deviation = 1, double mean = 0) {
    const Argument tensor = empty(shape);
    std::normal_distribution<double> draw(mean, deviation);
    for (Index i = 0; i < tensor.size; ++i) static_cast<T*>(tensor.data)[i] = T(draw(random_));
    return tensor;
  }

  // Rounded to bfloat16, in which only the GPU's kernels take it.
  Argument narrow(const Shape& shape) {
    const Argument wide = normal(shape), tensor = empty<Bfloat16>(shape);
    for (Index i = 0; i < wide.size; ++i) {
      std::uint32_t bits;
      std::memcpy(&bits, static_cast<T*>(wide.data) + i, sizeof bits);
      const Bfloat16 half = static_cast<Bfloat16*>(tensor.data)[i] = {std::uint16_t(bits >> 16)};
      static_cast<T*>(wide.data)[i] = widened(half);
    }
    return device < 0 ? wide : tensor;
  }

  // Every fifth is padding.
  Argument labels(const Shape& shape, int ways) {
    const Argument tensor = empty<Index>(shape);
    for (Index i = 0; i < tensor.size; ++i) {
      static_cast<Index*>(tensor.data)[i] = i % 5 == 4 ? kPadding : i % ways;
    }
    return tensor;
  }

  template <class U = T>
  Argument output(const Shape& shape) {
    return outputs_.emplace_back(empty<U>(shape));
  }

  Arguments gradients(const Arguments& inputs) {
    Arguments found;
    for (const Argument& x : inputs) {
      const bool floating = x.kind == Argument::kind_of<T>();
      found.push_back(floating ? output({x.shape, x.shape + x.dimensions}) : Argument{});
    }
    return found;
  }

  void run(const char* op, bool backward, std::initializer_list<Arguments> parts) {
    Arguments all;
    for (const Arguments& part : parts) all.insert(all.end(), part.begin(), part.end());
    launch(op, backward, all, *this);
  }

  std::vector<double> results() const {
    std::vector<double> values;
    for (const Argument& y : outputs_) {
      for (Index i = 0; i < y.size; ++i) {
        values.push_back(y.kind == Argument::Kind::int64 ? double(static_cast<Index*>(y.data)[i])
                         : y.kind == Argument::Kind::bfloat16
                             ? widened(static_cast<Bfloat16*>(y.data)[i])
                             : double(static_cast<T*>(y.data)[i]));
      }
    }
    return values;
  }

 private:
  static float widened(Bfloat16 half) {
    const std::uint32_t bits = std::uint32_t(half.bits) << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  std::mt19937 random_{1};
  std::vector<void*> memory_;
  std::deque<Shape> shapes_;
  Arguments outputs_;
};

inline Argument number(double value) { return {Argument::Kind::number, value}; }
inline Argument text(const char* value) { return {Argument::Kind::text, 0, value}; }

}  // namespace uapml
