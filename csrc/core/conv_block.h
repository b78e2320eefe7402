// The problems of a convolutional block. Each runs in stages, one launch a stage.
#pragma once

#include "core/views.h"

namespace uapml {

struct Grid {
  int images, height, width;

  UAPML_INLINE Index pixels() const { return Index(images) * height * width; }
  UAPML_INLINE Grid pooled() const { return {images, height / 2, width / 2}; }
  UAPML_INLINE Index pixel(Index image, int row) const { return (image * height + row) * width; }
};

// Divides numbers below 2^31 by multiplying, which is several times faster.
class Divisor {
 public:
  Divisor() = default;
  UAPML_INLINE explicit Divisor(int value) : value(value) {
    while (Index(1) << (shift_ - 31) < value) ++shift_;
    factor_ = std::uint32_t(ceil_div<Index>(Index(1) << shift_, value));
  }

  struct Result {
    int quotient, remainder;
  };
  UAPML_INLINE Result operator()(int n) const {
    const int quotient = int(std::uint64_t(std::uint32_t(n)) * factor_ >> shift_);
    return {quotient, n - quotient * value};
  }

  int value = 1;

 private:
  int shift_ = 31;
  std::uint32_t factor_ = 1u << 31;
};

struct Columns {
  int begin, end;
};

struct Band {
  Index image;
  int first_row, rows;
};

// The images cut into bands of rows. An item takes `span` bands, however many threads there are, so
// that the order of every sum is fixed.
struct Bands {
  int rows, height, span, items;
  Divisor per_image;
  Index count;

  UAPML_INLINE Index begin(int item) const { return Index(item) * span; }
  UAPML_INLINE Index end(int item) const { return least(count, begin(item + 1)); }

  UAPML_INLINE Band operator[](Index number) const {
    const Index image = number >> 31 ? number / per_image.value : per_image(int(number)).quotient;
    const int first = int(number - image * per_image.value) * rows;
    return {image, first, least(rows, height - first)};
  }
};

// How a block's large tensors lie in memory.
struct Storage {
  bool narrow;   // their elements are Bfloat16, though arithmetic and all else is in float
  bool aligned;  // each row starts at a multiple of 16 bytes
};

template <class T>
struct Norm {
  int channels;
  const T *weight, *bias;
  const T *running_mean, *running_variance;  // null to use the batch's statistics
  T epsilon;
  T *batch_mean, *batch_variance;  // outputs of the forward pass; the variance is unbiased
  T *mean, *inverse_deviation;     // whichever were used; on the tape
};

// Batch norm, ReLU and 2x2 max-pooling, with channels last.
template <class T>
struct NormPool {
  enum Stage { pool, statistics, normalise, sum_gradients, total, spread } stage;
  Grid grid;
  Bands bands;     // of two rows
  Divisor across;  // the cells in a band, counting one that an odd width cuts short
  Divisor parts;   // of the channels, each with items of its own
  int part_size;
  Norm<T> norm;
  Storage storage;
  const void *x, *y_bar;
  void *y, *x_bar;
  void* extreme;      // the element of x behind each of y; on the tape
  Matrix<T> partial;  // two rows for each item: mean and squared deviations, or the two gradients
  T *counts, *weight_bar, *bias_bar;
};

// The derivative of NormPool's gradients under the batch's own statistics, along given directions.
// Here y is an input, and the results are x_bar, weight_bar and y_bar_bar.
template <class T>
struct NormPoolTwice : NormPool<T> {
  static constexpr int kSums = 5, kFactors = 7;

  const T *along_x, *along_weight, *along_bias;
  T* y_bar_bar;
  Matrix<T> factors;  // what `total` works out for `spread`
};

// The same as NormPool after a 3x3 convolution of few channels, whose output is never stored.
template <class T>
struct ConvNormPool {
  static constexpr int kMostPlanes = 4;

  enum Stage { merge, statistics, total, finish } stage;
  Grid grid;
  Bands bands;
  Divisor width, across;  // the pixels in a row, and the whole cells
  Divisor pitch;          // the width with its padding, made even
  Divisor by_plane;
  Norm<T> norm;
  Storage storage;
  bool rounded;            // the factors of a product may be rounded to TF32
  int planes, taps;        // the image's channels, and nine times as many
  const T* images;         // [images, planes, height, width]
  Matrix<const T> filter;  // [channels, taps]
  const void* y_bar;
  void* y;
  Matrix<T> partial;  // a block of rows for each item
  T* counts;
  Matrix<T> covariance;  // of the patches
  Matrix<T> folded;  // the filter times the norm's scale, [taps, channels], over the norm's shift
  Matrix<T> totals;  // the sums of gradient times centred patch, [taps, channels], over its own
  Matrix<T> filter_bar;
  T *weight_bar, *bias_bar;

  // On the tape.
  T* patch_mean;
  Matrix<T> transposed, covariance_filter;  // [taps, channels]
  Matrix<std::uint8_t> winners;             // which of four pixels is behind each of y; 4 if none
};

// Its passes over the images are kernels of their own, since each needs all the registers it can
// get.
template <class T>
struct PatchMoments : ConvNormPool<T> {};
template <class T>
struct PatchPool : ConvNormPool<T> {};
template <class T>
struct PatchGradients : ConvNormPool<T> {};
// The transpose of PatchGradients: y is the folded filter's response at the given winners.
template <class T>
struct PatchSelect : ConvNormPool<T> {};

// A 3x3 convolution with a padding of one and channels last, by Winograd's F(Side x Side, 3x3).
template <class T, int Side>
struct Winograd {
  static constexpr int kPoints = (Side + 2) * (Side + 2);

  enum Stage { filter, flipped_filter, convolve, correlate, filter_gradient } stage;
  Grid grid;
  int inputs, outputs;  // channels of x and y
  int slabs;            // items of `correlate`
  Matrix<const T> x, y_bar;
  Matrix<const T> weight;  // the layer's, [out channels, 9 * in channels]
  Matrix<T> y, weight_bar;
  Matrix<T> transformed;  // for each point: the filter's transform, or each slab's gradient of it

  // The first row of one of the filter's matrices. An odd spacing keeps them in different cache
  // sets.
  UAPML_INLINE Index filter_row(int matrix) const { return Index(matrix) * (inputs | 1); }

  UAPML_INLINE Index tiles() const {
    return Index(grid.images) * ceil_div(grid.height, Side) * ceil_div(grid.width, Side);
  }
};

template <class T>
using SmallTiles = Winograd<T, 2>;
template <class T>
using LargeTiles = Winograd<T, 4>;

}  // namespace uapml
