// The three products with an image's patches that algorithms/conv_norm_pool.h describes.
#pragma once

#include "cuda/patch_convolution.h"
#include "cuda/patch_moments.h"
#include "cuda/patch_winners.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Patches : PatchTile<T> {
 public:
  using PatchTile<T>::PatchTile;

  template <class Team>
  UAPML_KERNEL void sum_products(Team& team, int item, const T* origin, Matrix<T> sums) const {
    TileMoments<T>(*this).sum_products(team, item, origin, sums);
  }

  template <class Team, class Format, class F>
  UAPML_KERNEL void convolve(Team& team, Format format, int item, F f) const {
    TileConvolution<T>(*this).convolve(team, format, item, f);
  }

  template <class Team, class Format>
  UAPML_KERNEL void sum_winners(Team& team, Format format, int item, const T* origin,
                                Matrix<T> sums) const {
    TileWinners<T>(*this).sum_winners(team, format, item, origin, sums);
  }
};

}  // namespace uapml::UAPML_TARGET
