// The sums of the patches and of their products: on tensor cores, or exactly.
#pragma once

#include "cuda/patch_tile.h"

namespace uapml::UAPML_TARGET {

template <class T>
class TileMoments : PatchTile<T> {
  using Tile = PatchTile<T>;
  using Tile::K, Tile::p, Tile::pitch_, Tile::plane_, Tile::tile_, Tile::rounded,
      Tile::pixel_offset, Tile::add_warps, Tile::rows_of;
  using typename Tile::Rows;

 public:
  UAPML_KERNEL explicit TileMoments(const Tile& tile) : Tile(tile) {}

  template <class Team>
  UAPML_KERNEL void sum_products(Team& team, int item, const T* origin, Matrix<T> sums) const {
    fill(team, K + 1, K, sums, T(0));
    if constexpr (kHasTf32 && kTuned<T, decltype(team.block())>) {
      if (rounded()) return products_on_tensor_cores(team.block(), item, origin, sums);
    }
    exact_products(team.block(), item, origin, sums);
  }

 private:
  // The terms are eight pixels, and the same registers serve as both factors.
  template <class Block>
  UAPML_KERNEL void products_on_tensor_cores(Block block, int item, const T* origin,
                                             Matrix<T> sums) const {
    const int t = block.rank() % 4;
    const Rows rows = rows_of(block.rank() % kWarp / 4);
    this->template bands<true>(block, item, origin, [&](Band b) {
      // Tensor cores round their sums towards zero, so these are kept short.
      Pack<T, 4> tiles[6] = {};
      const int pixels = b.rows * p.grid.width;
      UAPML_UNROLL_BY(1)
      for (int first = block.rank() / kWarp * 8; first < pixels;
           first += block.size() / kWarp * 8) {
        T x[4][2];
        UAPML_UNROLL for (int j = 0; j < 2; ++j) {
          const int pixel = first + t + 4 * j, place = pixel_offset(pixel);
          UAPML_UNROLL for (int i = 0; i < 4; ++i) {
            x[i][j] = pixel < pixels ? *rows.at(i, place) : T(0);
          }
        }
        UAPML_UNROLL for (int n = 0; n < 6; ++n) {
          if (n == 2 && K < 16) break;
          const int i = n < 2 ? 0 : 2, l = n - i;
          tiles[n] = warp_product(block, {{x[i][0], x[i + 1][0], x[i][1], x[i + 1][1]}},
                                  {{x[l][0], x[l][1]}}, tiles[n]);
        }
      }
      UAPML_UNROLL for (int pair = 0; pair < 6; pair += 2) {
        if (pair == 2 && K < 16) break;
        add_warps(block, tiles[pair], tiles[pair + 1], [&](int lane, int i, T total) {
          const int k = (pair < 2 ? 0 : 16) + lane / 4 + i % 4 / 2 * 8;
          const int l = ((pair < 4 ? 0 : 2) + i / 4) * 8 + lane % 4 * 2 + i % 2;
          if (k <= K && l < K) sums[k][l] += total;
        });
      }
    });
  }

  // A warp takes a row of one plane's taps against all nine of another's, with a pixel a lane.
  template <class Block>
  UAPML_KERNEL void exact_products(Block block, int item, const T* origin, Matrix<T> sums) const {
    const int lane = block.rank() % kWarp, tasks = 3 * p.planes * (p.planes + 1) / 2;
    this->template bands<false>(block, item, origin, [&](Band b) {
      UAPML_UNROLL_BY(1)
      for (int task = block.rank() / kWarp; task < tasks; task += block.size() / kWarp) {
        const int row = task % 3;
        int left = 0, right = task / 3;
        while (right > left) right -= ++left;
        T held[kWarp] = {};  // for each tap of the row, nine products and its plain sum
        UAPML_UNROLL_BY(1) for (int pixel = lane; pixel < b.rows * p.grid.width; pixel += kWarp) {
          const T* const patch = tile_ + pixel_offset(pixel);
          UAPML_UNROLL for (int i = 0; i < 30; ++i) {
            const int tap = i % 10;
            const T other = tap < 9 ? patch[right * plane_ + tap / 3 * pitch_ + tap % 3] : T(1);
            held[i] += patch[left * plane_ + row * pitch_ + i / 10] * other;
          }
        }
        const T total = scatter_sums<kWarpBits>(block, held);
        const int k = (3 * row + lane / 10) * p.planes + left, l = lane % 10 * p.planes + right;
        // Within one plane each pair of taps comes up twice. The plain sums are wanted only there.
        const bool wanted = lane % 10 == 9 ? left == right : left != right || l <= k;
        if (lane < 30 && wanted) sums[least(most(k, l), K)][least(k, l)] += total;
      }
    });
  }
};

}  // namespace uapml::UAPML_TARGET
