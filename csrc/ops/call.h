// A call's arguments, read in order. Python has already explained a user's mistakes; the checks
// here make sure that no call, however made, lets a kernel leave its tensors.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/backend.h"

namespace uapml {

struct Argument {
  enum class Kind { none, number, text, float32, float64, bfloat16, int64, uint8 };

  Kind kind = Kind::none;
  double number = 0;
  std::string_view text;
  void* data = nullptr;  // a tensor is contiguous, and on the call's device
  const Index* shape = nullptr;
  int dimensions = 0;
  Index size = 0;

  explicit operator bool() const { return kind != Kind::none; }

  template <class T>
  static constexpr Kind kind_of() {
    using U = std::remove_const_t<T>;
    if constexpr (std::is_same_v<U, float>) return Kind::float32;
    if constexpr (std::is_same_v<U, double>) return Kind::float64;
    if constexpr (std::is_same_v<U, Bfloat16>) return Kind::bfloat16;
    if constexpr (std::is_same_v<U, Index>) return Kind::int64;
    if constexpr (std::is_same_v<U, std::uint8_t>) return Kind::uint8;
  }
};

class Call {
 public:
  Call(std::string_view op, const std::vector<Argument>& arguments, Context& context)
      : context(context), op_(op), arguments_(arguments) {}

  Context& context;

  [[noreturn]] void refuse(const std::string& why) const {
    throw std::invalid_argument(std::string(op_) + ": " + why);
  }
  void require(bool holds, const char* what) const {
    if (!holds) refuse(std::string("the kernel needs ") + what);
  }

  const Argument& next() {
    require(position_ < arguments_.size(), "more arguments");
    return arguments_[position_++];
  }

  double number() {
    const Argument& argument = next();
    require(argument.kind == Argument::Kind::number, "a number");
    return argument.number;
  }

  int count(const char* name) { return limited(number(), name); }

  // The position of the next argument among `names`.
  int choice(std::initializer_list<std::string_view> names) {
    const std::string_view text = next().text;
    int position = 0;
    for (const auto name : names) {
      if (name == text) return position;
      ++position;
    }
    refuse("unknown setting '" + std::string(text) + "'");
  }

  // A tensor's size along an axis counted from the last, which is -1. Zero for an absent tensor.
  int extent(const Argument& tensor, int axis, const char* name) const {
    if (!tensor) return 0;
    require(tensor.dimensions + axis >= 0, "a tensor of more dimensions");
    return limited(double(tensor.shape[tensor.dimensions + axis]), name);
  }

  template <class T>
  Matrix<T> optional(const Argument& tensor, Index rows, Index columns) const {
    if (!tensor) return {};
    require(tensor.kind == Argument::kind_of<T>(), "tensors of matching dtypes");
    Index size = 0;
    require(!__builtin_mul_overflow(rows, columns, &size) && tensor.size == size,
            "tensors of matching shapes");
    return {static_cast<T*>(tensor.data), columns};
  }

  template <class T>
  Matrix<T> matrix(const Argument& tensor, Index rows, Index columns) const {
    require(bool(tensor), "a tensor where it got None");
    return optional<T>(tensor, rows, columns);
  }

  // A row for each task, or one row that they share.
  template <class T>
  Matrix<const T> per_task(const Argument& tensor, Index tasks, Index columns) const {
    if (tensor.size != columns) return matrix<const T>(tensor, tasks, columns);
    return {matrix<const T>(tensor, 1, columns).data, 0};
  }

  // Labels on a GPU are left to the kernel, which answers a bad one with NaN.
  Matrix<const Index> labels(const Argument& tensor, int tasks, int examples, int ways) const {
    const auto labels = matrix<const Index>(tensor, tasks, examples);
    for (Index i = 0; context.device < 0 && i < tensor.size; ++i) {
      const Index label = labels.data[i];
      if (label == kPadding || (label >= 0 && label < ways)) continue;
      refuse("labels holds " + std::to_string(label) + " but there are " + std::to_string(ways) +
             " classes; expected 0 to " + std::to_string(ways - 1) + ", or -100 for padding");
    }
    return labels;
  }

  // Memory for kernels to pass results in. `lay_out(arena)` is called to measure it, then to use
  // it.
  template <class F>
  void workspace(F lay_out) {
    Arena measure(nullptr, 64);
    lay_out(measure);
    Arena arena(context.allocate(measure.used()), 64);
    lay_out(arena);
  }

  int limited(double value, const char* name) const {
    if (!(value >= 0 && value <= kMaxSize)) {
      refuse(std::string("the number of ") + name + " must be at most " + std::to_string(kMaxSize));
    }
    return int(value);
  }

 private:
  std::string_view op_;
  const std::vector<Argument>& arguments_;
  std::size_t position_ = 0;
};

// Runs the launcher of this name, in the dtype of its first argument.
void launch(std::string_view op, bool backward, const std::vector<Argument>& arguments,
            Context& context);

}  // namespace uapml
