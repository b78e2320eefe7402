// Products with an image's patches, read in place from a padded tile of the image.
// algorithms/conv_norm_pool.h describes them.
//
// Each has a form for tensor cores, and an exact one for every other case.
#pragma once

#include "algorithms/algorithm.h"
#include "cuda/channels.h"
#include "cuda/tensor_cores.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Patches {
 public:
  template <class Pass>
  UAPML_INLINE Patches(const Pass& problem, Arena& arena)
      : p(problem),
        C(p.norm.channels),
        K(p.taps),
        pitch_(p.pitch.value),
        plane_(ceil_div((p.bands.rows + 2) * pitch_, kWarp) * kWarp + kPlaneBanks),
        tile_(arena.vector<T>(p.planes * plane_ + 2)),
        filter_(arena.matrix<T>(std::is_same_v<Pass, PatchPool<T>> ? K + 1 : 0,
                                ceil_div(C, kChunk) * kChunk)),
        channels_(std::is_same_v<Pass, PatchGradients<T>> ? 10 : kAdded / 2, 1, C, arena) {}

  template <class Team>
  UAPML_KERNEL void sum_products(Team& team, int item, const T* origin, Matrix<T> sums) const {
    fill(team, K + 1, K, sums, T(0));
    if constexpr (kHasTf32 && kTuned<T, decltype(team.block())>) {
      if (rounded()) return products_on_tensor_cores(team.block(), item, origin, sums);
    }
    exact_products(team.block(), item, origin, sums);
  }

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
  static constexpr int kChunk = 32;       // channels that a warp takes at a time
  static constexpr int kPlaneBanks = 10;  // between planes, so that three of them clash least
  static constexpr int kAdded = 8;        // sums of each thread that the warps add up at a time

  // Tensor cores take 32 rows: the taps, and a row of ones for the plain sums.
  UAPML_KERNEL bool rounded() const { return p.rounded && K < 32; }

  // Each of four lanes has eight channels, in runs of N, so that their accesses are adjacent.
  template <int N>
  UAPML_KERNEL static int channel_of(int group, int number) {
    return (number / N * 4 + group) * N + number % N;
  }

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

  // The terms are eight pixels, and the same registers serve as both factors.
  template <class Block>
  UAPML_KERNEL void products_on_tensor_cores(Block block, int item, const T* origin,
                                             Matrix<T> sums) const {
    const int t = block.rank() % 4;
    const Rows rows = rows_of(block.rank() % kWarp / 4);
    bands<true>(block, item, origin, [&](Band b) {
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
    bands<false>(block, item, origin, [&](Band b) {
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
    bands<true>(block, item, nullptr, [&](Band b) {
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
    bands<false>(block, item, nullptr, [&](Band b) {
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

  // The terms are one corner of eight cells, where the losers count as zeros. A lane reads four
  // channels, each of which is a column of a different product.
  template <class Block, class Stored>
  UAPML_KERNEL void winners_on_tensor_cores(Block block, int item, const T* origin,
                                            Matrix<const Stored> y_bar, Matrix<T> sums) const {
    constexpr int kCells = 4;  // that a lane reads at a time, to keep enough loads in flight
    const int g = block.rank() % kWarp / 4, t = block.rank() % 4;
    const Rows rows = rows_of(g);
    bands<true>(block, item, origin, [&](Band b) {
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
    bands<false>(team.block(), item, origin, [&](Band b) {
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

  const ConvNormPool<T>& p;
  const int C, K;
  const int pitch_, plane_;  // places in a row of the tile, and in a plane
  T* const tile_;
  const Matrix<T> filter_;  // the folded one, with its channels in the order that lanes take them
  const Channels<T> channels_;
};

}  // namespace uapml::UAPML_TARGET
