// Sweeps over the channels of many pixels, on a block. algorithms/batch_norm.h describes them.
#pragma once

#include "core/conv_block.h"
#include "cuda/packs.h"
#include "cuda/team.h"

namespace uapml::UAPML_TARGET {

constexpr int kSweepThreads = 256, kSweepWarps = kSweepThreads / kWarp;
// One sector of memory. Narrow slabs leave each thread few rows, whose latency is all they cost.
constexpr int kSlab = 8;

template <class S, int Lanes>
struct Format {
  using Stored = S;
  static constexpr int kLanes = Lanes;
};

template <class T>
using Plain = Format<T, 1>;

// The kernel whose scratch is too large for shared memory is rare, and gets no tuned forms: they
// would double the time to compile.
struct DeviceBlocks;
template <class T, class Block>
constexpr bool kTuned = std::is_same_v<T, float> && !std::is_same_v<Block, DeviceBlocks>;

template <class T, class Block, class F>
UAPML_KERNEL void with_format(Team<T, Block>&, [[maybe_unused]] Storage storage, F f) {
  if constexpr (kTuned<T, Block>) {
    if (storage.aligned) return storage.narrow ? f(Format<Bfloat16, 8>{}) : f(Format<float, 4>{});
  }
  if constexpr (std::is_same_v<T, float>) {
    if (storage.narrow) return f(Plain<Bfloat16>{});
  }
  f(Plain<T>{});
}

template <class T>
class Channels {
 public:
  UAPML_INLINE Channels(int most_sums, int, int, Arena& arena)
      : partial_(arena.vector<T>(kSweepWarps * most_sums * kWidth)) {}

  // A thread keeps its columns and strides down the rows, `Together` rows at a time.
  template <int Sums, int Together = 4, class Team, class Format, class Place, class Constants,
            class F, class... Done>
  UAPML_KERNEL void sweep(Team& team, Format, Columns columns, int m, Place place,
                          Constants constants, F f, Done... done) const {
    constexpr int N = Format::kLanes, kPass = least(kWidth, kWarp * N);
    const auto block = team.block();
    UAPML_UNROLL_BY(1) for (int begin = columns.begin; begin < columns.end; begin += kPass) {
      const int width = least(kPass, columns.end - begin);
      const int bits = bits_for(width / N), across = 1 << bits, step = block.size() >> bits;
      const int column = (block.rank() & (across - 1)) * N;
      Pack<T, N> sums[Sums + 1] = {};
      if (column < width) {
        const PackedLanes<T, N> at{begin + column};
        const auto held = constants(at);
        int i = block.rank() >> bits;
        if constexpr (Together > 1) {
          UAPML_UNROLL_BY(1) for (; i + (Together - 1) * step < m; i += Together * step) {
            UAPML_UNROLL for (int j = 0; j < Together; ++j) f(place(i + j * step), at, held, sums);
          }
        }
        UAPML_UNROLL_BY(1) for (; i < m; i += step) f(place(i), at, held, sums);
      }
      if constexpr (Sums > 0) {
        add_up<Sums>(block, sums, across, width, [&](int offset, Pack<T, 1>* totals) {
          (done(PackedLanes<T, 1>{begin + offset}, totals), ...);
        });
      }
      block.sync();
    }
  }

  // Free between sweeps: two numbers a thread for each of `most_sums`.
  UAPML_KERNEL T* scratch() const { return partial_; }

 private:
  static constexpr int kWidth = 64;  // the most columns in one pass

  // Over the lanes of a warp that have the same columns, and then over the warps.
  template <int Sums, class Block, int N, class Done>
  UAPML_KERNEL void add_up(Block block, Pack<T, N>* sums, int across, int width, Done done) const {
    const auto partial = [&](int warp, int sum) { return partial_ + (warp * Sums + sum) * kWidth; };
    UAPML_UNROLL_BY(1) for (int mask = across; mask < kWarp; mask *= 2) {
      UAPML_UNROLL for (int j = 0; j < Sums; ++j) {
        sums[j] =
            Pack<T, N>::of([&](int i) { return sums[j][i] + block.exchange(sums[j][i], mask); });
      }
    }
    if (const int lane = block.rank() % kWarp; lane < across) {
      UAPML_UNROLL for (int j = 0; j < Sums; ++j) {
        store_aligned(partial(block.rank() / kWarp, j) + lane * N, sums[j]);
      }
    }
    block.sync();
    UAPML_UNROLL_BY(1) for (int column = block.rank(); column < width; column += block.size()) {
      Pack<T, 1> totals[Sums] = {};
      UAPML_UNROLL for (int warp = 0; warp < kSweepWarps; ++warp) {
        if (warp * kWarp >= block.size()) continue;
        UAPML_UNROLL for (int j = 0; j < Sums; ++j) totals[j] =
            totals[j] + partial(warp, j)[column];
      }
      done(column, totals);
    }
  }

  T* const partial_;
};

}  // namespace uapml::UAPML_TARGET
