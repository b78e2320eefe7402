// Views of memory that the caller owns.
#pragma once

#include <cstdint>
#include <type_traits>

// What core/ defines is compiled into every back end. It is always inlined, so that the linker
// never has an AVX2 copy to hand to the baseline.
#ifdef __CUDACC__
#define UAPML_INLINE __host__ __device__ __forceinline__
#define UAPML_KERNEL __device__ __forceinline__
#else
#define UAPML_INLINE __attribute__((always_inline)) inline
#define UAPML_KERNEL inline
#endif

namespace uapml {

using Index = std::int64_t;

// The upper half of a float.
struct Bfloat16 {
  std::uint16_t bits;
};

constexpr Index kPadding = -100;  // as a label

// Kernels keep labels and row numbers in floats, which count exactly up to here.
constexpr int kMaxSize = 1 << 24;

template <class I>
UAPML_INLINE constexpr I least(I a, I b) {
  return b < a ? b : a;
}
template <class I>
UAPML_INLINE constexpr I most(I a, I b) {
  return a < b ? b : a;
}
template <class I>
UAPML_INLINE constexpr I ceil_div(I a, I b) {
  return (a + b - 1) / b;
}

// Rows of adjacent elements. A stride of zero repeats one row, as when tasks share a parameter.
template <class T>
struct Matrix {
  T* data;
  Index stride;

  UAPML_INLINE T* operator[](Index row) const { return data + row * stride; }
  UAPML_INLINE Matrix from(Index row) const { return {data + row * stride, stride}; }
  UAPML_INLINE Matrix every(Index rows) const { return {data, stride * rows}; }
  UAPML_INLINE explicit operator bool() const { return data != nullptr; }
  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  UAPML_INLINE operator Matrix<U>() const {
    return {data, stride};
  }
};

// A factor or the starting value of a product, with any strides. The default stands for zeros.
template <class T>
struct Operand {
  const T* data;
  Index row_stride, column_stride;

  UAPML_INLINE Operand(const T* data = nullptr, Index row_stride = 0, Index column_stride = 0)
      : data(data), row_stride(row_stride), column_stride(column_stride) {}
  template <class U>
  UAPML_INLINE Operand(Matrix<U> m) : Operand(m.data, m.stride, 1) {}

  UAPML_INLINE static Operand in_each_row(const T* row) { return {row, 0, 1}; }
  UAPML_INLINE static Operand in_each_column(const T* column) { return {column, 1, 0}; }
  UAPML_INLINE Operand transposed() const { return {data, column_stride, row_stride}; }
  UAPML_INLINE T operator()(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
  UAPML_INLINE Operand from(Index row, Index column) const {
    if (!data) return *this;
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// relu(m + shift), with one shift for each row, as the right factor of a product.
template <class T>
struct Rectified {
  Matrix<const T> m;
  const T* shift;

  UAPML_INLINE Rectified from(Index row) const { return {m.from(row), shift + row}; }
};

// Where an arena put its pieces, in bytes, and their strides.
struct Layout {
  static constexpr int kPieces = 32;

  int count = 0;  // past kPieces, the layout is incomplete
  int offsets[kPieces], strides[kPieces];
};

// Hands out pieces of one buffer. Laying out over a null buffer measures the size to allocate.
class Arena {
 public:
  // Rows take an odd number of `line` bytes, which spreads a column over the cache's sets or
  // shared memory's banks. Zero packs them.
  UAPML_INLINE Arena(const void* base, int line, Layout* record = nullptr)
      : base_(static_cast<char*>(const_cast<void*>(base))), line_(line), record_(record) {}
  // Hands out the recorded pieces again, in their order.
  UAPML_INLINE Arena(char* base, const Layout& layout)
      : base_(base), repeats_(true), recorded_(&layout) {}

  template <class T>
  UAPML_INLINE Matrix<T> matrix(Index rows, Index columns) {
    if (repeats_) {
      const int piece = next_++;
      return {reinterpret_cast<T*>(base_ + recorded_->offsets[piece]), recorded_->strides[piece]};
    }
    const Index size = sizeof(T), offset = used_;
    const Index bytes =
        line_ && columns ? (ceil_div(columns * size, line_) | 1) * line_ : columns * size;
    used_ += rows * bytes;
    if (record_ && record_->count++ < Layout::kPieces) {
      record_->offsets[record_->count - 1] = int(offset);
      record_->strides[record_->count - 1] = int(bytes / size);
    }
    return {reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(base_) + offset), bytes / size};
  }
  template <class T>
  UAPML_INLINE T* vector(Index size) {
    return matrix<T>(1, size).data;
  }
  UAPML_INLINE Index used() const { return used_; }

 private:
  char* base_;
  Index line_ = 0, used_ = 0;
  Layout* record_ = nullptr;
  bool repeats_ = false;
  const Layout* recorded_ = nullptr;
  int next_ = 0;
};

}  // namespace uapml
