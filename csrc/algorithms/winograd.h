// A 3x3 convolution in 16 multiplications for each 2x2 tile of output, or 36 for each 4x4 tile,
// where the direct one takes 36 and 144.
//
// Summed over input channels, each elementwise product of transforms becomes a matrix product. Only
// the CPU runs this: a GPU has cuDNN.
#pragma once

#include "algorithms/winograd_transforms.h"

namespace uapml::UAPML_TARGET {

template <class T, int Side>
class Algorithm<Winograd<T, Side>> {
  using Problem = Winograd<T, Side>;
  using Stage = typename Problem::Stage;
  using OfPatch = typename Transforms<T, Side>::OfPatch;
  using OfFilter = typename Transforms<T, Side>::OfFilter;
  using OfTile = typename Transforms<T, Side>::OfTile;
  static constexpr int kPatch = Side + 2, kPoints = Problem::kPoints;

 public:
  static Work work(const Problem& p) {
    const double tile = double(kPoints) * p.inputs * p.outputs;
    if (p.stage == Stage::convolve) {
      return {chunks(p), 1, tile * kChunk, kUnshared};
    }
    if (p.stage == Stage::correlate) return {p.slabs, 1, tile * p.tiles() / p.slabs, kUnshared};
    return {1, 1, 16 * tile, 2};
  }

  UAPML_INLINE Algorithm(const Problem& problem, int, Arena& arena)
      : p(problem),
        widest_(most(p.inputs, p.outputs)),
        planes_(arena.matrix<T>(scratch_rows(p), widest_)),
        outside_(arena.matrix<T>(2, widest_)) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int item, int) const {
    switch (p.stage) {
      case Stage::filter:
      case Stage::flipped_filter:
        return transform_filter(team);
      case Stage::convolve:
        return convolve(team, item);
      case Stage::correlate:
        return correlate(team, item);
      case Stage::filter_gradient:
        return filter_gradient(team);
    }
  }

 private:
  // Tiles taken at a time. At 64 channels their transforms fit in L2, and the products
  // repay reading the filter's.
  static constexpr int kChunk = 36;

  UAPML_INLINE static int chunks(const Problem& p) {
    return int(ceil_div<Index>(p.tiles(), kChunk));
  }

  UAPML_INLINE static Index scratch_rows(const Problem& p) {
    if (p.stage == Stage::convolve) return (kPoints + 1) * kPlane;
    if (p.stage == Stage::correlate) return 2 * kPoints * kPlane;
    return p.stage == Stage::filter ? 9 * Index(p.inputs) : 0;
  }

  // An odd number of rows spreads a tile's values over the cache's sets.
  static constexpr int kPlane = kChunk + 1;
  UAPML_KERNEL Matrix<T> plane(int number) const { return planes_.from(number * kPlane); }

  // The pixels of a square around a tile. Those outside the image are `outside`.
  template <int Size, class U>
  struct Window {
    U* pixels[Size][Size];

    UAPML_INLINE Window(Grid grid, Matrix<U> m, Index tile, U* outside) {
      const int across = ceil_div(grid.width, Side), down = ceil_div(grid.height, Side);
      const int margin = (Size - Side) / 2;
      const int left = int(tile % across) * Side - margin,
                top = int(tile / across % down) * Side - margin;
      const Index first = grid.pixel(tile / across / down, top) + left;
      UAPML_UNROLL for (int i = 0; i < Size; ++i) {
        UAPML_UNROLL for (int j = 0; j < Size; ++j) {
          const bool inside = unsigned(top + i) < unsigned(grid.height) &&
                              unsigned(left + j) < unsigned(grid.width);
          pixels[i][j] = inside ? m[first + Index(i) * grid.width + j] : outside;
        }
      }
    }
  };

  // Transforms the windows of `count` tiles into a plane for each point.
  template <int Size, class Team, class F>
  UAPML_KERNEL void transform_tiles(Team& team, F transform, Matrix<const T> source, int channels,
                                    Index first, int count, Matrix<T> to) const {
    for (int tile = 0; tile < count; ++tile) {
      const Window<Size, const T> window(p.grid, source, first + tile, outside_[0]);
      const Matrix<T> out = to.from(tile).every(kPlane);
      team.columns(channels, [&](auto at) {
        in_two_dimensions<Size>(
            transform, [&](int i, int j) { return at.load(window.pixels[i][j]); },
            [&](int i, int j, auto value) { at.store(out[kPatch * i + j], value); });
      });
    }
  }

  // The gradient of x is a convolution too: with the filter turned round and its channels swapped.
  template <class Team>
  UAPML_KERNEL void transform_filter(Team& team) const {
    const bool flipped = p.stage == Stage::flipped_filter;
    if (!flipped) team.transpose(p.outputs, 9 * p.inputs, planes_, p.weight);
    team.each(p.inputs, p.outputs, [&](int row, auto at) {
      const auto load = [&](int i, int j) {
        const Index tap = 3 * i + j;
        return at.load(flipped ? p.weight[row] + (8 - tap) * p.outputs
                               : planes_[tap * p.inputs + row]);
      };
      in_two_dimensions<3>(OfFilter{}, load, [&](int i, int j, auto value) {
        at.store(p.transformed[p.filter_row(kPatch * i + j) + row], value);
      });
    });
  }

  template <class Team>
  UAPML_KERNEL void convolve(Team& team, int item) const {
    const Index size = ceil_div<Index>(p.tiles(), chunks(p)), first = item * size;
    const int count = int(least(size, p.tiles() - first));
    fill(team, 1, widest_, outside_, T(0));
    transform_tiles<kPatch>(team, OfPatch{}, p.x, p.inputs, first, count, plane(1));
    // Each product overwrites the plane that the one before has used.
    for (int i = 0; i < kPoints; ++i) {
      team.product(count, p.outputs, p.inputs, plane(i), plane(i + 1),
                   p.transformed.from(p.filter_row(i)), {});
    }
    for (int tile = 0; tile < count; ++tile) {
      const Window<Side, T> window(p.grid, p.y, first + tile, outside_[1]);
      const Matrix<T> in = planes_.from(tile).every(kPlane);
      team.columns(p.outputs, [&](auto at) {
        in_two_dimensions<kPatch>(
            OfTile{}, [&](int i, int j) { return at.load(in[kPatch * i + j]); },
            [&](int i, int j, auto value) { at.store(window.pixels[i][j], value); });
      });
    }
  }

  // A slab's share of the transformed filter's gradient, [points, outputs, inputs].
  template <class Team>
  UAPML_KERNEL void correlate(Team& team, int slab) const {
    const Index begin = p.tiles() * slab / p.slabs, end = p.tiles() * (slab + 1) / p.slabs;
    fill(team, 1, widest_, outside_, T(0));
    for (Index first = begin; first == begin || first < end; first += kChunk) {
      const int count = int(least<Index>(kChunk, end - first));
      transform_tiles<kPatch>(team, OfPatch{}, p.x, p.inputs, first, count, plane(0));
      transform_tiles<Side>(team, OfTile{}, p.y_bar, p.outputs, first, count, plane(kPoints));
      for (int i = 0; i < kPoints; ++i) {
        const Matrix<T> sum{p.transformed[slab] + Index(i) * p.outputs * p.inputs, p.inputs};
        team.product(p.outputs, p.inputs, count, sum, Operand<T>(plane(kPoints + i)).transposed(),
                     plane(i), first == begin ? Matrix<T>{} : sum);
      }
    }
  }

  template <class Team>
  UAPML_KERNEL void filter_gradient(Team& team) const {
    team.each(p.outputs, p.inputs, [&](int row, auto at) {
      in_two_dimensions<kPatch>(
          OfFilter{},
          [&](int i, int j) {
            return at.load(p.transformed[Index(kPatch * i + j) * p.outputs + row]);
          },
          [&](int i, int j, auto value) {
            at.store(p.weight_bar[row] + Index(3 * i + j) * p.inputs, value);
          });
    });
  }

  const Problem& p;
  const int widest_;
  const Matrix<T> planes_;
  const Matrix<T> outside_;  // a pixel of zeros to read, and one to write and forget
};

}  // namespace uapml::UAPML_TARGET
