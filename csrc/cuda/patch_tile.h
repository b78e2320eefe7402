// A padded tile of an image in scratch memory, from which a block reads patches in place.
#pragma once

#include "algorithms/algorithm.h"
#include "cuda/channels.h"
#include "cuda/tensor_cores.h"

namespace uapml::UAPML_TARGET {

template <class T>
class PatchTile {
 public:
  template <class Pass>
  UAPML_INLINE PatchTile(const Pass& problem, Arena& arena)
      : p(problem),
        C(p.norm.channels),
        K(p.taps),
        pitch_(p.pitch.value),
        plane_(ceil_div((p.bands.rows + 2) * pitch_, kWarp) * kWarp + kPlaneBanks),
        tile_(arena.vector<T>(p.planes * plane_ + 2)),
        filter_(arena.matrix<T>(std::is_same_v<Pass, PatchPool<T>> ? K + 1 : 0,
                                ceil_div(C, kChunk) * kChunk)),
        channels_(std::is_same_v<Pass, PatchGradients<T>> ? 10 : kAdded / 2, 1, C, arena) {}

 protected:
  static constexpr int kChunk = 32;       // channels that a warp takes at a time
  static constexpr int kPlaneBanks = 10;  // between planes, so that three of them clash least
  static constexpr int kAdded = 8;        // sums of each thread that the warps add up at a time

  // Tensor cores take 32 rows: the taps, and a row of ones for the plain sums.
  UAPML_KERNEL bool rounded() const { return p.rounded && K < 32; }

  UAPML_KERNEL int cells(Band b) const { return b.rows / 2 * (p.grid.width / 2); }
  UAPML_KERNEL Index first_cell(Band b) const {
    return p.grid.pooled().pixel(b.image, b.first_row / 2);
  }

  // Places in the tile: of the corner of a pixel's or a cell's patch, and of a tap from there.
  UAPML_KERNEL int pixel_offset(int pixel) const {
    const auto [row, column] = p.width(pixel);
    return row * pitch_ + column;
  }
  UAPML_KERNEL int cell_offset(int cell) const {
    const auto [row, column] = p.across(cell);
    return 2 * (row * pitch_ + column);
  }
  UAPML_KERNEL int tap_offset(int k) const {
    const auto [tap, plane] = p.by_plane(k);
    return plane * plane_ + tap / 3 * pitch_ + tap % 3;
  }

  // Calls f(band) for each of an item's bands, with the tile holding it less the origin, if any.
  // Two ones follow the last plane.
  template <bool Round, class Block, class F>
  UAPML_KERNEL void bands(Block block, int item, const T* origin, F f) const {
    constexpr int kPlanes = ConvNormPool<T>::kMostPlanes, kTogether = 4;
    const Index plane_pixels = Index(p.grid.height) * p.grid.width;
    if (block.rank() < 2) tile_[p.planes * plane_ + block.rank()] = 1;
    UAPML_UNROLL_BY(1)
    for (Index number = p.bands.begin(item); number < p.bands.end(item); ++number) {
      const Band b = p.bands[number];
      const T* const image = p.images + b.image * p.planes * plane_pixels;
      const int size = (b.rows + 2) * pitch_;
      UAPML_UNROLL_BY(1)
      for (int first = block.rank(); first < size; first += kTogether * block.size()) {
        T loaded[kTogether][kPlanes];
        UAPML_UNROLL for (int j = 0; j < kTogether; ++j) {
          const int i = first + j * block.size();
          const auto place = p.pitch(i);
          const int row = b.first_row + place.quotient - 1, column = place.remainder - 1;
          const bool inside = i < size && unsigned(row) < unsigned(p.grid.height) &&
                              unsigned(column) < unsigned(p.grid.width);
          const Index pixel = Index(row) * p.grid.width + column;
          UAPML_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
            loaded[j][plane] = inside && plane < p.planes
                                   ? load_constant<T, 1>(image + plane * plane_pixels + pixel)[0]
                                   : T(0);
          }
        }
        UAPML_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          if (plane >= p.planes) break;
          const T zero = origin ? origin[plane] : T(0);
          UAPML_UNROLL for (int j = 0; j < kTogether; ++j) {
            T value = loaded[j][plane] - zero;
            if constexpr (Round) value = to_tf32(value);
            if (const int i = first + j * block.size(); i < size) tile_[plane * plane_ + i] = value;
          }
        }
      }
      block.sync();
      f(b);
      block.sync();
    }
  }

  // Calls done(lane, i, total) with the sum over the warps of each lane's i-th value.
  template <class Block, class Done>
  UAPML_KERNEL void add_warps(Block block, Pack<T, 4> low, Pack<T, 4> high, Done done) const {
    T* const partial = channels_.scratch();
    T* const own = partial + block.rank() / kWarp * kWarp * kAdded + block.rank() % kWarp;
    UAPML_UNROLL for (int i = 0; i < kAdded; ++i) own[i * kWarp] = i < 4 ? low[i % 4] : high[i % 4];
    block.sync();
    UAPML_UNROLL_BY(1) for (int i = block.rank(); i < kWarp * kAdded; i += block.size()) {
      T total = 0;
      UAPML_UNROLL for (int warp = 0; warp < kSweepWarps; ++warp) {
        if (warp * kWarp < block.size()) total += partial[warp * kWarp * kAdded + i];
      }
      done(i % kWarp, i / kWarp, total);
    }
    block.sync();
  }

  // A lane's four rows of the patches for tensor cores: g, g + 8, g + 16 and g + 24. Those past
  // the taps hold ones, at whatever place they are read.
  struct Rows {
    const char* start[4];
    int stride[4];

    UAPML_KERNEL const T* at(int i, int place) const {
      return reinterpret_cast<const T*>(start[i] + stride[i] * place);
    }
  };

  UAPML_KERNEL Rows rows_of(int g) const {
    Rows rows;
    UAPML_UNROLL for (int i = 0; i < 4; ++i) {
      const int k = g + 8 * i;
      rows.stride[i] = k < K ? sizeof(T) : 0;
      rows.start[i] =
          reinterpret_cast<const char*>(tile_ + (k < K ? tap_offset(k) : p.planes * plane_));
    }
    return rows;
  }

  const ConvNormPool<T>& p;
  const int C, K;
  const int pitch_, plane_;  // places in a row of the tile, and in a plane
  T* const tile_;
  const Matrix<T> filter_;  // the folded one, with its channels in the order that lanes take them
  const Channels<T> channels_;
};

}  // namespace uapml::UAPML_TARGET
