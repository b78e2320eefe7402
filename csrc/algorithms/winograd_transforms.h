// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), for tiles of output of side `Side`.
//
// From Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". With d a patch of side
// Side + 2 and g a filter, the tile is A'((G g G') * (B' d B))A.
#pragma once

#include "algorithms/algorithm.h"

namespace uapml::UAPML_TARGET {

template <class V, int Size>
struct Line {
  V at[Size];

  UAPML_INLINE V operator[](int i) const { return at[i]; }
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
    UAPML_UNROLL for (int i = 0; i < Size; ++i) column.at[i] = rows[i][j];
    const Result result = transform(column);
    UAPML_UNROLL for (int i = 0; i < kResult; ++i) store(i, j, result[i]);
  }
}

// `OfPatch` is B'. `OfFilter` is G and `OfTile` is A', each with its transpose for the gradient.
template <class T, int Side>
struct Transforms;

// At the points 0, 1, -1 and infinity.
template <class T>
struct Transforms<T, 2> {
  using V = Vector<T>;

  struct OfPatch {
    UAPML_INLINE Line<V, 4> operator()(Line<V, 4> d) const {
      return {{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}};
    }
  };

  struct OfFilter {
    UAPML_INLINE Line<V, 4> operator()(Line<V, 3> g) const {
      const V ends = g[0] + g[2];
      return {{g[0], (ends + g[1]) / 2, (ends - g[1]) / 2, g[2]}};
    }
    UAPML_INLINE Line<V, 3> operator()(Line<V, 4> u) const {
      const V middle = (u[1] + u[2]) / 2;
      return {{u[0] + middle, (u[1] - u[2]) / 2, middle + u[3]}};
    }
  };

  struct OfTile {
    UAPML_INLINE Line<V, 2> operator()(Line<V, 4> m) const {
      return {{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}};
    }
    UAPML_INLINE Line<V, 4> operator()(Line<V, 2> y) const {
      return {{y[0], y[0] + y[1], y[0] - y[1], -y[1]}};
    }
  };
};

// At the points 0, a, -a, b, -b and infinity. Near-reciprocal points round less than the usual 1
// and 2, and the powers of these are exact.
template <class T>
struct Transforms<T, 4> {
  using V = Vector<T>;
  static constexpr T a = 0.625, b = 1.5, aa = a * a, bb = b * b;
  // Lagrange's denominators, inverted.
  static constexpr T k0 = 1 / (aa * bb), ka = 1 / (2 * aa * (aa - bb)),
                     kb = 1 / (2 * bb * (bb - aa));

  struct OfPatch {
    UAPML_INLINE Line<V, 6> operator()(Line<V, 6> d) const {
      const V even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
      const V even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
      return {{even_a - aa * (d[2] - bb * d[0]), even_a + a * odd_a, even_a - a * odd_a,
               even_b + b * odd_b, even_b - b * odd_b, d[5] - bb * d[3] - aa * odd_a}};
    }
  };

  struct OfFilter {
    UAPML_INLINE Line<V, 6> operator()(Line<V, 3> g) const {
      const V even_a = ka * (g[0] + aa * g[2]), even_b = kb * (g[0] + bb * g[2]);
      return {{k0 * g[0], even_a + ka * a * g[1], even_a - ka * a * g[1], even_b + kb * b * g[1],
               even_b - kb * b * g[1], g[2]}};
    }
    UAPML_INLINE Line<V, 3> operator()(Line<V, 6> u) const {
      const V even_a = ka * (u[1] + u[2]), even_b = kb * (u[3] + u[4]);
      return {{k0 * u[0] + even_a + even_b, ka * a * (u[1] - u[2]) + kb * b * (u[3] - u[4]),
               aa * even_a + bb * even_b + u[5]}};
    }
  };

  struct OfTile {
    UAPML_INLINE Line<V, 4> operator()(Line<V, 6> m) const {
      const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
      return {{m[0] + even_a + even_b, a * odd_a + b * odd_b, aa * even_a + bb * even_b,
               m[5] + a * aa * odd_a + b * bb * odd_b}};
    }
    UAPML_INLINE Line<V, 6> operator()(Line<V, 4> y) const {
      const V even_a = y[0] + aa * y[2], odd_a = y[1] + aa * y[3];
      const V even_b = y[0] + bb * y[2], odd_b = y[1] + bb * y[3];
      return {{y[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b,
               y[3]}};
    }
  };
};

}  // namespace uapml::UAPML_TARGET
