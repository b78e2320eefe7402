// The convolution of the patches: on tensor cores, or exactly.
#pragma once

#include "cuda/patch_tile.h"

namespace uapml::UAPML_TARGET {

template <class T>
class TileConvolution : PatchTile<T> {
  using Tile = PatchTile<T>;
  using Tile::C, Tile::K, Tile::p, Tile::pitch_, Tile::plane_, Tile::tile_, Tile::filter_,
      Tile::kChunk, Tile::rounded, Tile::cells, Tile::first_cell, Tile::cell_offset,
      Tile::tap_offset;

 public:
  UAPML_KERNEL explicit TileConvolution(const Tile& tile) : Tile(tile) {}

  // A lane takes one cell and eight channels, and a warp eight cells and a chunk of channels.
  template <class Team, class Format, class F>
  UAPML_KERNEL void convolve(Team& team, Format format, int item, F f) const {
    constexpr int N = Format::kLanes;
    const auto block = team.block();
    const int padded = ceil_div(C, kChunk) * kChunk;
    UAPML_UNROLL_BY(1) for (int j = block.rank() % kChunk; j < padded; j += kChunk) {
      const int channel = j / kChunk * kChunk + channel_of<N>(j % kChunk / 8, j % 8);
      UAPML_UNROLL_BY(4) for (int k = block.rank() / kChunk; k <= K; k += block.size() / kChunk) {
        filter_[k][j] = channel < C ? load_constant<T, 1>(p.folded[k] + channel)[0] : T(0);
      }
    }
    if constexpr (kHasTf32 && N > 1) {
      if (rounded()) return convolve_on_tensor_cores(block, format, item, f);
    }
    exact_convolution(block, format, item, f);
  }

 private:
  // Each of four lanes has eight channels, in runs of N, so that their accesses are adjacent.
  template <int N>
  UAPML_KERNEL static int channel_of(int group, int number) {
    return (number / N * 4 + group) * N + number % N;
  }

  // Gives f the four pixels `x(corner, number)` of each of a lane's eight channels.
  template <int N, class F, class X>
  UAPML_KERNEL void finish_cell(Index cell, int chunk, int group, F f, X x) const {
    UAPML_UNROLL for (int first = 0; first < 8; first += N) {
      const PackedLanes<T, N> at{chunk + channel_of<N>(group, first)};
      const auto corner = [&](int c) {
        return Pack<T, N>::of([&](int i) { return x(c, first + i); });
      };
      if (at.column < C) f(cell, at, corner(0), corner(1), corner(2), corner(3));
    }
  }

  // The tap that is term 4i + t of the convolution, or K for none. Three lanes read one row of a
  // plane, which keeps them out of each other's banks; the fourth has the ninth such row.
  UAPML_KERNEL int term(int i, int t) const {
    const int row = t < 3 ? i : 8, column = t < 3 ? t : i;
    return row < 3 * p.planes && column < 3 ? (row % 3 * 3 + column) * p.planes + row / 3 : K;
  }

  // A product's rows are the left pixels of eight cells and then their right ones, so that a lane
  // ends up with all four pixels of a cell. The filter stays in registers.
  template <class Block, class Format, class F>
  UAPML_KERNEL void convolve_on_tensor_cores(Block block, Format, int item, F f) const {
    const int g = block.rank() % kWarp / 4, t = block.rank() % 4;
    int taps[8];
    UAPML_UNROLL for (int i = 0; i < 8; ++i) {
      const int k = term(i, t) < K ? term(i, t) : term(i, 0);
      taps[i] = k < K ? tap_offset(k) : 0;
    }
    this->template bands<true>(block, item, nullptr, [&](Band b) {
      const int count = cells(b);
      const Index first_pooled = first_cell(b);
      UAPML_UNROLL_BY(1) for (int chunk = 0; chunk < C; chunk += kChunk) {
        T factors[8][4];
        UAPML_UNROLL for (int i = 0; i < 8; ++i) {
          const T* const row = filter_[term(i, t)] + chunk + g / 2 * 8 + g % 2;
          UAPML_UNROLL for (int n = 0; n < 4; ++n) {
            factors[i][n] = term(i, t) < K ? to_tf32(row[2 * n]) : T(0);
          }
        }
        const auto shift = load_aligned<8>(filter_[K] + chunk + 8 * t);
        UAPML_UNROLL_BY(1)
        for (int first = block.rank() / kWarp * 8; first < count;
             first += block.size() / kWarp * 8) {
          const T* const patch = tile_ + cell_offset(least(first + g, count - 1));
          Pack<T, 4> tiles[2][4];
          UAPML_UNROLL for (int i = 0; i < 8; i += 2) {
            if (i == 4 && K < 16) break;
            UAPML_UNROLL for (int row = 0; row < 2; ++row) {
              const T *const low = patch + row * pitch_ + taps[i], *const high = patch +
                                                                                 row * pitch_ +
                                                                                 taps[i + 1];
              const Pack<T, 4> a{{low[0], low[1], high[0], high[1]}};
              UAPML_UNROLL for (int n = 0; n < 4; ++n) {
                const Pack<T, 4> start{
                    {shift[2 * n], shift[2 * n + 1], shift[2 * n], shift[2 * n + 1]}};
                tiles[row][n] = warp_product(block, a, {{factors[i][n], factors[i + 1][n]}},
                                             i ? tiles[row][n] : start);
              }
            }
          }
          if (first + g >= count) continue;
          finish_cell<Format::kLanes>(
              first_pooled + first + g, chunk, t, f,
              [&](int corner, int i) { return tiles[corner / 2][i / 2][corner % 2 * 2 + i % 2]; });
        }
      }
    });
  }

  template <class Block, class Format, class F>
  UAPML_KERNEL void exact_convolution(Block block, Format, int item, F f) const {
    // Neighbouring lanes share a part of the filter, which halves the cost of reading it.
    const int group = block.rank() / 2 % 4, own = block.rank() / 8 * 2 + block.rank() % 2;
    this->template bands<false>(block, item, nullptr, [&](Band b) {
      UAPML_UNROLL_BY(1) for (int cell = own; cell < cells(b); cell += block.size() / 4) {
        const T* const patch = tile_ + cell_offset(cell);
        UAPML_UNROLL_BY(1) for (int chunk = 0; chunk < C; chunk += kChunk) {
          const Matrix<T> filter{filter_.data + chunk + 8 * group, filter_.stride};
          const auto shift = load_aligned<8>(filter[K]);
          Pack<T, 8> sums[4] = {shift, shift, shift, shift};
          UAPML_UNROLL_BY(1) for (int plane = 0; plane < p.planes; ++plane) {
            Pack<T, 2> x[4][2];
            UAPML_UNROLL for (int i = 0; i < 8; ++i) {
              x[i / 2][i % 2] =
                  load_aligned<2>(patch + plane * plane_ + i / 2 * pitch_ + i % 2 * 2);
            }
            UAPML_UNROLL for (int tap = 0; tap < 9; ++tap) {
              const auto weights = load_aligned<8>(filter[tap * p.planes + plane]);
              UAPML_UNROLL for (int c = 0; c < 4; ++c) {
                const int column = tap % 3 + c % 2;
                sums[c] = sums[c] + weights * x[tap / 3 + c / 2][column / 2][column % 2];
              }
            }
          }
          finish_cell<Format::kLanes>(first_cell(b) + cell, chunk, group, f,
                                      [&](int corner, int i) { return sums[corner][i]; });
        }
      }
    });
  }
};

}  // namespace uapml::UAPML_TARGET
