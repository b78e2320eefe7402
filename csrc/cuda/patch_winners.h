// The patches that won their pooling cells, times the gradient: on tensor cores, or exactly.
#pragma once

#include "cuda/patch_tile.h"

namespace uapml::UAPML_TARGET {

template <class T>
class TileWinners : PatchTile<T> {
  using Tile = PatchTile<T>;
  using Tile::C, Tile::K, Tile::p, Tile::pitch_, Tile::plane_, Tile::tile_, Tile::channels_,
      Tile::kChunk, Tile::rounded, Tile::cells, Tile::first_cell, Tile::cell_offset,
      Tile::add_warps, Tile::rows_of;
  using typename Tile::Rows;

 public:
  UAPML_KERNEL explicit TileWinners(const Tile& tile) : Tile(tile) {}

  template <class Team, class Format>
  UAPML_KERNEL void sum_winners(Team& team, Format format, int item, const T* origin,
                                Matrix<T> sums) const {
    const Matrix<const typename Format::Stored> y_bar{
        static_cast<const typename Format::Stored*>(p.y_bar), C};
    if constexpr (kHasTf32 && Format::kLanes > 1) {
      if (rounded()) return winners_on_tensor_cores(team.block(), item, origin, y_bar, sums);
    }
    gather_winners<least(Format::kLanes, 4)>(team, item, origin, y_bar, sums);
  }

 private:
  // The terms are one corner of eight cells, where the losers count as zeros. A lane reads four
  // channels, each of which is a column of a different product.
  template <class Block, class Stored>
  UAPML_KERNEL void winners_on_tensor_cores(Block block, int item, const T* origin,
                                            Matrix<const Stored> y_bar, Matrix<T> sums) const {
    constexpr int kCells = 4;  // that a lane reads at a time, to keep enough loads in flight
    const int g = block.rank() % kWarp / 4, t = block.rank() % 4;
    const Rows rows = rows_of(g);
    this->template bands<true>(block, item, origin, [&](Band b) {
      const int count = cells(b);
      const Matrix<const Stored> band_bar = y_bar.from(first_cell(b));
      const std::uint8_t* const band_winners = p.winners[first_cell(b)];
      UAPML_UNROLL_BY(1) for (int chunk = 0; chunk < C; chunk += kChunk) {
        // Channels past the last repeat it, and are not stored.
        const PackedLanes<T, 4> at{least(chunk + 4 * g, C - 4)};
        Pack<T, 4> tiles[2][4] = {};
        UAPML_UNROLL_BY(1)
        for (int first = block.rank() / kWarp * 4 * kCells; first < count;
             first += block.size() / kWarp * 4 * kCells) {
          int places[kCells];
          Pack<int, 4> winners[kCells];
          Pack<T, 4> bars[kCells];
          UAPML_UNROLL for (int j = 0; j < kCells; ++j) {
            const int wanted = first + t + 4 * j, cell = least(wanted, count - 1);
            places[j] = cell_offset(cell);
            winners[j] = at.read_bytes(band_winners + Index(cell) * C, wanted < count ? 0 : 4);
            bars[j] = read(at, band_bar[cell]);
            if constexpr (std::is_same_v<Stored, T>) {
              bars[j] = Pack<T, 4>::of([&](int n) { return to_tf32(bars[j][n]); });
            }
          }
          UAPML_UNROLL for (int step = 0; step < 2 * kCells; ++step) {
            const int j = step / 4 * 2, corner = step % 4;
            const auto x = [&](int i, int cell) {
              return rows.at(i, places[cell] + corner / 2 * pitch_)[corner % 2];
            };
            const Pack<T, 4> upper{{x(0, j), x(1, j), x(0, j + 1), x(1, j + 1)}};
            const Pack<T, 4> lower{{x(2, j), x(3, j), x(2, j + 1), x(3, j + 1)}};
            UAPML_UNROLL for (int n = 0; n < 4; ++n) {
              const auto bar = Pack<T, 2>::of(
                  [&](int i) { return winners[j + i][n] == corner ? bars[j + i][n] : T(0); });
              tiles[0][n] = warp_product(block, upper, bar, tiles[0][n]);
              tiles[1][n] = warp_product(block, lower, bar, tiles[1][n]);
            }
          }
        }
        UAPML_UNROLL for (int n = 0; n < 4; ++n) {
          add_warps(block, tiles[0][n], tiles[1][n], [&](int lane, int i, T total) {
            const int k = lane / 4 + i / 2 * 8, channel = chunk + 4 * (lane % 4 * 2 + i % 2) + n;
            if (k <= K && channel < C) sums[k][channel] += total;
          });
        }
      }
    });
  }

  // Without tensor cores it is faster to read the winner's patch alone, a plane at a time.
  template <int N, class Team, class Stored>
  UAPML_KERNEL void gather_winners(Team& team, int item, const T* origin,
                                   Matrix<const Stored> y_bar, Matrix<T> sums) const {
    this->template bands<false>(team.block(), item, origin, [&](Band b) {
      const Index first = first_cell(b);
      UAPML_UNROLL_BY(1) for (int plane = 0; plane < p.planes; ++plane) {
        channels_.template sweep<10, 2>(
            team, Format<Stored, N>{}, {0, C}, cells(b), [](int cell) { return cell; },
            [](auto) { return 0; },
            [&](int cell, auto at, int, Pack<T, N>* held) {
              const T* const patch = tile_ + plane * plane_ + cell_offset(cell);
              const auto winner = at.read_bytes(p.winners[first + cell]);
              const auto bar = where(winner == 4, at.all(T(0)), read(at, y_bar[first + cell]));
              UAPML_UNROLL for (int tap = 0; tap < 9; ++tap) {
                held[tap] = held[tap] + bar * Pack<T, N>::of([&](int i) {
                                          return patch[((winner[i] >> 1 & 1) + tap / 3) * pitch_ +
                                                       (winner[i] & 1) + tap % 3];
                                        });
              }
              held[9] = held[9] + bar;
            },
            [&](auto at, Pack<T, 1>* totals) {
              UAPML_UNROLL for (int tap = 0; tap < 10; ++tap) {
                T* const row = sums[tap * p.planes + plane];
                if (tap < 9 || plane == 0) at.store(row, at.load(row) + totals[tap]);
              }
            });
      }
    });
  }
};

}  // namespace uapml::UAPML_TARGET
