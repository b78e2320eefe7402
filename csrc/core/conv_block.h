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

// The images cut into bands of rows. An item takes `span` bands, however many threads there are, so
// that the order of every sum is fixed.
struct Bands {
  int rows, per_image, span, items;
  Index count;

  UAPML_INLINE Index begin(int item) const { return Index(item) * span; }
  UAPML_INLINE Index end(int item) const { return least(count, begin(item + 1)); }
};

template <class T>
struct Norm {
  int channels;
  const T *weight, *bias;
  const T *running_mean, *running_variance;  // null to use the batch's statistics
  T epsilon;
  T *batch_mean, *batch_variance;  // outputs of the forward pass
  T *mean, *inverse_deviation;     // whichever were used; on the tape
};

// Batch norm, ReLU and 2x2 max-pooling, with channels last.
template <class T>
struct NormPool {
  enum Stage { pool, statistics, normalise, sum_gradients, spread } stage;
  Grid grid;
  Bands bands;
  Norm<T> norm;
  Matrix<const T> x, y_bar;
  Matrix<T> y, x_bar;
  Matrix<T> extreme;  // the element of x behind each of y; on the tape
  Matrix<T> partial;  // two rows for each item: mean and squared deviations, or the two gradients
  T *counts, *weight_bar, *bias_bar;
};

// The same after a 3x3 convolution of few channels, whose output is never stored.
template <class T>
struct ConvNormPool {
  enum Stage { moments, statistics, pool, sum_gradients, finish } stage;
  Grid grid;
  Bands bands;
  Norm<T> norm;
  int planes, taps;        // the image's channels, and nine times as many
  const T* images;         // [images, planes, height, width]
  Matrix<const T> filter;  // [channels, taps]
  Matrix<const T> y_bar;
  Matrix<T> y;
  Matrix<T> partial;  // a block of rows for each item
  T* counts;
  Matrix<T> folded;  // the filter times the norm's scale, [taps, channels], over the norm's shift
  Matrix<T> totals;  // the sums of gradient times centred patch, [taps, channels], over its own
  Matrix<T> filter_bar;
  T *weight_bar, *bias_bar;

  // On the tape.
  T* patch_mean;
  Matrix<T> transposed, covariance_filter;  // [taps, channels]
  Matrix<std::uint8_t> winners;             // which of four pixels is behind each of y; 4 if none
};

// A 3x3 convolution with a padding of one and channels last, by Winograd's F(2x2, 3x3).
template <class T>
struct Winograd {
  enum Stage { filter, flipped_filter, convolve, correlate, filter_gradient } stage;
  Grid grid;
  int inputs, outputs;  // channels of x and y
  int slabs;            // items of `correlate`
  Matrix<const T> x, y_bar;
  Matrix<const T> weight;  // the layer's, [out channels, 9 * in channels]
  Matrix<T> y, weight_bar;
  Matrix<T> transformed;  // 16 matrices: the filter's transform, or its gradient for each slab

  // The first row of one of the filter's matrices. An odd spacing keeps them in different cache
  // sets.
  UAPML_INLINE Index filter_row(int matrix) const { return Index(matrix) * (inputs | 1); }

  UAPML_INLINE Index tiles() const {
    return Index(grid.images) * ceil_div(grid.height, 2) * ceil_div(grid.width, 2);
  }
};

}  // namespace uapml
