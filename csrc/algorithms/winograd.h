// A 3x3 convolution in 16 multiplications for each 2x2 tile of output, where the direct one
// takes 36.
//
// From Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". With d a 4x4 patch and
// g a filter, the tile is A'((G g G') * (B' d B))A. Summed over input channels, each of the 16
// elementwise products becomes a matrix product. Only the CPU runs this: a GPU has cuDNN.
#pragma once

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

template <class V, int Size>
struct Line {
  V at[Size];
};

// Applies a transform of lines to the rows of a square, and then to the columns of the result.
template <int Size, class F, class Load, class Store>
UAPML_INLINE void in_two_dimensions(F transform, Load load, Store store) {
  using V = decltype(load(0, 0));
  using Result = decltype(transform(Line<V, Size>{}));
  constexpr int kResult = sizeof(Result) / sizeof(V);
  Result rows[Size];
  UAPML_UNROLL for (int i = 0; i < Size; ++i) {
    Line<V, Size> row;
    UAPML_UNROLL for (int j = 0; j < Size; ++j) row.at[j] = load(i, j);
    rows[i] = transform(row);
  }
  UAPML_UNROLL for (int j = 0; j < kResult; ++j) {
    Line<V, Size> column;
    UAPML_UNROLL for (int i = 0; i < Size; ++i) column.at[i] = rows[i].at[j];
    const Result result = transform(column);
    UAPML_UNROLL for (int i = 0; i < kResult; ++i) store(i, j, result.at[i]);
  }
}

// B'.
struct OfPatch {
  template <class V>
  UAPML_INLINE Line<V, 4> operator()(Line<V, 4> d) const {
    return {{d.at[0] - d.at[2], d.at[1] + d.at[2], d.at[2] - d.at[1], d.at[1] - d.at[3]}};
  }
};

// G, and its transpose for the gradient.
struct OfFilter {
  template <class V>
  UAPML_INLINE Line<V, 4> operator()(Line<V, 3> g) const {
    const V ends = g.at[0] + g.at[2];
    return {{g.at[0], (ends + g.at[1]) / 2, (ends - g.at[1]) / 2, g.at[2]}};
  }
  template <class V>
  UAPML_INLINE Line<V, 3> operator()(Line<V, 4> u) const {
    const V middle = (u.at[1] + u.at[2]) / 2;
    return {{u.at[0] + middle, (u.at[1] - u.at[2]) / 2, middle + u.at[3]}};
  }
};

// A', and its transpose for the gradient.
struct OfTile {
  template <class V>
  UAPML_INLINE Line<V, 2> operator()(Line<V, 4> m) const {
    return {{m.at[0] + m.at[1] + m.at[2], m.at[1] - m.at[2] - m.at[3]}};
  }
  template <class V>
  UAPML_INLINE Line<V, 4> operator()(Line<V, 2> y) const {
    return {{y.at[0], y.at[0] + y.at[1], y.at[0] - y.at[1], -y.at[1]}};
  }
};

template <class T>
class Algorithm<Winograd<T>> {
  using Stage = typename Winograd<T>::Stage;

 public:
  static Work work(const Winograd<T>& p) {
    const double tile = 16.0 * p.inputs * p.outputs;
    if (p.stage == Stage::convolve) {
      return {chunks(p), 1, tile * kChunk, kUnshared};
    }
    if (p.stage == Stage::correlate) return {p.slabs, 1, tile * p.tiles() / p.slabs, kUnshared};
    return {1, 1, 16 * tile, 2};
  }

  UAPML_INLINE Algorithm(const Winograd<T>& problem, int, Arena& arena)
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
  // Tiles taken at a time. Their transforms fit in L2 beside those of a 64 x 64 filter.
  static constexpr int kChunk = 36;

  UAPML_INLINE static int chunks(const Winograd<T>& p) {
    return int(ceil_div<Index>(p.tiles(), kChunk));
  }

  UAPML_INLINE static Index scratch_rows(const Winograd<T>& p) {
    if (p.stage == Stage::convolve) return 17 * kPlane;
    if (p.stage == Stage::correlate) return 32 * kPlane;
    return p.stage == Stage::filter ? 9 * Index(p.inputs) : 0;
  }

  // An odd number of rows spreads a tile's 16 values over the cache's sets.
  static constexpr int kPlane = kChunk + 1;
  UAPML_KERNEL Matrix<T> plane(int number) const { return planes_.from(number * kPlane); }

  // The pixels of a square around a tile. Those outside the image are `outside`.
  template <int Size, class U>
  struct Window {
    U* pixels[Size][Size];

    UAPML_INLINE Window(Grid grid, Matrix<U> m, Index tile, U* outside) {
      const int across = ceil_div(grid.width, 2), down = ceil_div(grid.height, 2);
      const int margin = Size / 2 - 1;
      const int left = int(tile % across) * 2 - margin,
                top = int(tile / across % down) * 2 - margin;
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

  // Transforms the windows of `count` tiles into 16 planes.
  template <int Size, class Team, class F>
  UAPML_KERNEL void transform_tiles(Team& team, F transform, Matrix<const T> source, int channels,
                                    Index first, int count, Matrix<T> to) const {
    for (int tile = 0; tile < count; ++tile) {
      const Window<Size, const T> window(p.grid, source, first + tile, outside_[0]);
      const Matrix<T> out = to.from(tile).every(kPlane);
      team.columns(channels, [&](auto at) {
        in_two_dimensions<Size>(
            transform, [&](int i, int j) { return at.load(window.pixels[i][j]); },
            [&](int i, int j, auto value) { at.store(out[4 * i + j], value); });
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
        at.store(p.transformed[p.filter_row(4 * i + j) + row], value);
      });
    });
  }

  template <class Team>
  UAPML_KERNEL void convolve(Team& team, int item) const {
    const Index size = ceil_div<Index>(p.tiles(), chunks(p)), first = item * size;
    const int count = int(least(size, p.tiles() - first));
    fill(team, 1, widest_, outside_, T(0));
    transform_tiles<4>(team, OfPatch{}, p.x, p.inputs, first, count, plane(1));
    // Each product overwrites the plane that the one before has used.
    for (int i = 0; i < 16; ++i) {
      team.product(count, p.outputs, p.inputs, plane(i), plane(i + 1),
                   p.transformed.from(p.filter_row(i)), {});
    }
    for (int tile = 0; tile < count; ++tile) {
      const Window<2, T> window(p.grid, p.y, first + tile, outside_[1]);
      const Matrix<T> in = planes_.from(tile).every(kPlane);
      team.columns(p.outputs, [&](auto at) {
        in_two_dimensions<4>(
            OfTile{}, [&](int i, int j) { return at.load(in[4 * i + j]); },
            [&](int i, int j, auto value) { at.store(window.pixels[i][j], value); });
      });
    }
  }

  // A slab's share of the transformed filter's gradient, [16, outputs, inputs].
  template <class Team>
  UAPML_KERNEL void correlate(Team& team, int slab) const {
    const Index begin = p.tiles() * slab / p.slabs, end = p.tiles() * (slab + 1) / p.slabs;
    fill(team, 1, widest_, outside_, T(0));
    for (Index first = begin; first == begin || first < end; first += kChunk) {
      const int count = int(least<Index>(kChunk, end - first));
      transform_tiles<4>(team, OfPatch{}, p.x, p.inputs, first, count, plane(0));
      transform_tiles<2>(team, OfTile{}, p.y_bar, p.outputs, first, count, plane(16));
      for (int i = 0; i < 16; ++i) {
        const Matrix<T> sum{p.transformed[slab] + Index(i) * p.outputs * p.inputs, p.inputs};
        team.product(p.outputs, p.inputs, count, sum, Operand<T>(plane(16 + i)).transposed(),
                     plane(i), first == begin ? Matrix<T>{} : sum);
      }
    }
  }

  template <class Team>
  UAPML_KERNEL void filter_gradient(Team& team) const {
    team.each(p.outputs, p.inputs, [&](int row, auto at) {
      in_two_dimensions<4>(
          OfFilter{},
          [&](int i, int j) { return at.load(p.transformed[Index(4 * i + j) * p.outputs + row]); },
          [&](int i, int j, auto value) {
            at.store(p.weight_bar[row] + Index(3 * i + j) * p.inputs, value);
          });
    });
  }

  const Winograd<T>& p;
  const int widest_;
  const Matrix<T> planes_;
  const Matrix<T> outside_;  // a pixel of zeros to read, and one to write and forget
};

}  // namespace uapml::UAPML_TARGET
