// Batch norm, ReLU and max-pooling in one pass over the input.
//
// Batch norm is monotone in each channel. So the pass that gathers the statistics also pools, by
// the maximum or, under a negative weight, the minimum, and only the pooled quarter is normalised.
#pragma once

#include "algorithms/batch_norm.h"

namespace uapml::UAPML_TARGET {

template <class T>
class Algorithm<NormPool<T>> {
  using Stage = typename NormPool<T>::Stage;

 public:
  static constexpr int kThreads = kSweepThreads, kBlocksPerProcessor = 2;

  static Work work(const NormPool<T>& p) {
    const int C = p.norm.channels;
    if (p.stage == Stage::statistics || p.stage == Stage::total) {
      return {slabs(C), 1, 20.0 * p.bands.items * least(C, kSlab), kUnshared};
    }
    const int items = p.bands.items * p.parts.value;
    return {items, 1, 20.0 * p.grid.pixels() * C / most(items, 1), kUnshared};
  }

  UAPML_INLINE Algorithm(const NormPool<T>& problem, int, Arena& arena, int sums = 2,
                         int constants = 6)
      : p(problem), C(p.norm.channels), channels_(sums, constants, C, arena) {}

  template <class Team>
  UAPML_KERNEL void run(Team& team, int number, int) const {
    if (p.stage == Stage::statistics) return statistics(team, slab(number, C));
    if (p.stage == Stage::total) return total(team, slab(number, C));
    const auto [bands, part] = p.parts(number);
    const Item item{bands, {part * p.part_size, least((part + 1) * p.part_size, C)}};
    with_format(team, p.storage, [&](auto format) {
      if (p.stage == Stage::normalise) return normalise(team, format, item);
      if (p.stage == Stage::sum_gradients) return sum_gradients(team, format, item);
      if (p.stage == Stage::spread) return spread(team, format, item);
      p.norm.running_mean ? pool_and_normalise(team, format, item) : pool(team, format, item);
    });
  }

 protected:
  struct Item {
    int bands;  // which of their items
    Columns columns;
  };

  // Four pixels and their pooled one. At an odd edge there are fewer, which pooling drops.
  struct Cell {
    Index pixel, pooled;
    int pixels, step;
  };

  UAPML_KERNEL Index first_pixel(Index band) const {
    const Band b = p.bands[band];
    return p.grid.pixel(b.image, b.first_row);
  }

  UAPML_KERNEL Index first_pooled(Index band) const {
    const Band b = p.bands[band];
    return p.grid.pooled().pixel(b.image, b.first_row / 2);
  }

  template <int Sums, class Team, class Format, class... F>
  UAPML_KERNEL void cells(Team& team, Format format, Item item, F... f) const {
    const Index first = p.bands.begin(item.bands);
    const Index pixel = first_pixel(first), pooled = first_pooled(first);
    const Divisor across = p.across, per_image = p.bands.per_image;
    const int start = p.bands[first].first_row / 2, W = p.grid.width, odd = p.grid.height & 1;
    const auto cell = [=](int i) {
      const auto [band, column] = across(i);
      const auto [images, in_image] = per_image(start + band);
      const int short_bands = odd * images, columns = least(2, W - 2 * column);
      return Cell{pixel + ((2 * band - short_bands) * W + 2 * column),
                  pooled + ((band - short_bands) * (W >> 1) + column),
                  odd && in_image == per_image.value - 1 ? columns : 2 * columns,
                  columns == 2 ? 1 : W};
    };
    const int count = int(p.bands.end(item.bands) - first) * p.across.value;
    channels_.template sweep<Sums, 1>(team, format, item.columns, count, cell, f...);
  }

  template <int Sums, class Team, class Format, class... F>
  UAPML_KERNEL void pooled_pixels(Team& team, Format format, Item item, F... f) const {
    const Index first = first_pooled(p.bands.begin(item.bands));
    const int count = int(first_pooled(p.bands.end(item.bands)) - first);
    channels_.template sweep<Sums>(
        team, format, item.columns, count, [=](int i) { return first + i; }, f...);
  }

  template <class At, class S>
  UAPML_KERNEL static auto corners(At at, Matrix<const S> x, Cell cell, int width) {
    const Matrix<const S> top = x.from(cell.pixel), bottom = top.from(width);
    return values(read(at, top[0]), read(at, top[1]), read(at, bottom[0]), read(at, bottom[1]));
  }

  // `sign` is that of the weight. Under a weight of zero all four tie, and the first wins.
  template <class V>
  UAPML_KERNEL static V winner(V sign, const Values<V, 4>& x) {
    const V best = maximum(maximum(sign * x[0], sign * x[1]), maximum(sign * x[2], sign * x[3]));
    return where(sign == T(0), x[0], sign * best);
  }

  template <class At>
  UAPML_KERNEL auto sign(At at) const {
    const auto weight = at.load(p.norm.weight);
    return where(weight == T(0), weight, where(weight > T(0), at.all(T(1)), at.all(T(-1))));
  }

  template <class At>
  UAPML_KERNEL auto scale(At at) const {
    return at.load(p.norm.weight) * at.load(p.norm.inverse_deviation);
  }

  // The constants of `normalised`, and any others.
  template <class At, class... Others>
  UAPML_KERNEL auto affine(At at, Others... others) const {
    return values(at.load(p.norm.mean), scale(at), at.load(p.norm.bias), others...);
  }

  template <class V, class Affine>
  UAPML_KERNEL static V normalised(V x, const Affine& k) {
    return (x - k[0]) * k[1] + k[2];
  }

  template <class Team, class Format>
  UAPML_KERNEL void pool(Team& team, Format format, Item item) const {
    const auto x = stored(format, p.x, C);
    const auto extreme = stored(format, p.extreme, C);
    const Index first = first_pixel(p.bands.begin(item.bands));
    const T count = T(first_pixel(p.bands.end(item.bands)) - first);
    const int W = p.grid.width;
    // Sums are taken about the item's first pixel, so a large mean does not cancel the variance.
    const auto* const origin = x[first];
    cells<2>(
        team, format, item, [&](auto at) { return values(read(at, origin), sign(at)); },
        [=](Cell cell, auto at, const auto& k, auto sums) {
          const auto add = [&](auto... deviations) {
            sums[0] = sums[0] + (deviations + ...);
            sums[1] = sums[1] + ((deviations * deviations) + ...);
          };
          if (cell.pixels < 4) {
            add(read(at, x[cell.pixel]) - k[0]);
            if (cell.pixels == 2) add(read(at, x[cell.pixel + cell.step]) - k[0]);
            return;
          }
          const auto v = corners(at, x, cell, W);
          add(v[0] - k[0], v[1] - k[0], v[2] - k[0], v[3] - k[0]);
          write(at, extreme[cell.pooled], winner(k[1], v));
        },
        [&](auto at, auto sums) {
          const auto offset = sums[0] / count;
          if (at.column == 0) p.counts[item.bands] = count;
          at.store(p.partial[2 * item.bands], read(at, origin) + offset);
          at.store(p.partial[2 * item.bands + 1], sums[1] - offset * sums[0]);
        });
  }

  template <class Team, class Format>
  UAPML_KERNEL void pool_and_normalise(Team& team, Format format, Item item) const {
    const auto x = stored(format, p.x, C);
    const auto extreme = stored(format, p.extreme, C), y = stored(format, p.y, C);
    const int W = p.grid.width;
    const bool record = p.extreme != p.y;
    cells<0>(
        team, format, item, [&](auto at) { return affine(at, sign(at)); },
        [=](Cell cell, auto at, const auto& k, auto) {
          if (cell.pixels < 4) return;
          const auto best = winner(k[3], corners(at, x, cell, W));
          if (record) write(at, extreme[cell.pooled], best);
          write(at, y[cell.pooled], relu(normalised(best, k)));
        });
  }

  // The items' means are taken about the first of them.
  template <class Team>
  UAPML_KERNEL void statistics(Team& team, Columns columns) const {
    const T pixels = T(p.grid.pixels());
    const Matrix<const T> partial = p.partial;
    const T* const counts = p.counts;
    column_sums<2>(
        channels_, team, columns, p.norm.running_mean ? 0 : p.bands.items,
        [=](int i, auto at, auto sums) {
          const auto offset = read(at, partial[2 * i]) - read(at, partial[0]);
          sums[0] = sums[0] + counts[i] * offset;
          sums[1] = sums[1] + (read(at, partial[2 * i + 1]) + counts[i] * offset * offset);
        },
        [&](auto at, auto sums) {
          if (p.norm.running_mean) return use_running_statistics(at, p.norm);
          const auto offset = sums[0] / pixels;
          use_batch_statistics(at, p.norm, read(at, partial[0]) + offset,
                               sums[1] / pixels - offset * offset, pixels);
        });
  }

  template <class Team, class Format>
  UAPML_KERNEL void normalise(Team& team, Format format, Item item) const {
    const auto extreme = stored(format, p.extreme, C), y = stored(format, p.y, C);
    pooled_pixels<0>(
        team, format, item, [&](auto at) { return affine(at); },
        [=](Index i, auto at, const auto& k, auto) {
          write(at, y[i], relu(normalised(read(at, extreme[i]), k)));
        });
  }

  template <class At, class V, class Affine>
  UAPML_KERNEL static V through_relu(At at, V bar, V extreme, const Affine& k) {
    return where(normalised(extreme, k) <= T(0), at.all(T(0)), bar);
  }

  template <class Team, class Format>
  UAPML_KERNEL void sum_gradients(Team& team, Format format, Item item) const {
    const auto extreme = stored(format, p.extreme, C);
    const auto y_bar = stored(format, p.y_bar, C);
    pooled_pixels<2>(
        team, format, item, [&](auto at) { return affine(at); },
        [=](Index i, auto at, const auto& k, auto sums) {
          const auto x = read(at, extreme[i]), bar = through_relu(at, read(at, y_bar[i]), x, k);
          sums[0] = sums[0] + bar * (x - k[0]);
          sums[1] = sums[1] + bar;
        },
        [&](auto at, auto sums) {
          at.store(p.partial[2 * item.bands], sums[0]);
          at.store(p.partial[2 * item.bands + 1], sums[1]);
        });
  }

  template <class Team>
  UAPML_KERNEL void total(Team& team, Columns columns) const {
    const Matrix<const T> partial = p.partial;
    column_sums<2>(
        channels_, team, columns, p.bands.items,
        [=](int i, auto at, auto sums) {
          for (int j = 0; j < 2; ++j) sums[j] = sums[j] + read(at, partial[2 * i + j]);
        },
        [&](auto at, auto sums) {
          at.store(p.weight_bar, sums[0] * at.load(p.norm.inverse_deviation));
          at.store(p.bias_bar, sums[1]);
        });
  }

  // Every pixel gets the statistics' share of the gradient, and a cell's winner gets its own too.
  template <class Team, class Format>
  UAPML_KERNEL void spread(Team& team, Format format, Item item) const {
    const T share = p.norm.running_mean ? 0 : -1 / T(p.grid.pixels());
    const auto constants = [&](auto at) {
      const auto slope = at.load(p.norm.inverse_deviation) * at.load(p.weight_bar);
      return affine(at, sign(at), share * scale(at) * slope,
                    share * scale(at) * at.load(p.bias_bar));
    };
    const auto x = stored(format, p.x, C), y_bar = stored(format, p.y_bar, C);
    const auto x_bar = stored(format, p.x_bar, C);
    const int W = p.grid.width;
    cells<0>(team, format, item, constants, [=](Cell cell, auto at, const auto& k, auto) {
      const auto dense = [&](auto value) { return (value - k[0]) * k[4] + k[5]; };
      if (cell.pixels < 4) {
        for (int i = 0; i < cell.pixels; ++i) {
          const Index pixel = cell.pixel + i * cell.step;
          write(at, x_bar[pixel], dense(read(at, x[pixel])));
        }
        return;
      }
      // Found again, which costs less than reading it from the tape.
      const auto bar = read(at, y_bar[cell.pooled]), zero = at.all(T(0));
      const auto v = corners(at, x, cell, W);
      const auto extreme = winner(k[3], v);
      auto unclaimed = through_relu(at, bar, extreme, k) * k[1];
      UAPML_UNROLL for (int i = 0; i < 4; ++i) {
        const auto won = v[i] == extreme;
        write(at, x_bar[cell.pixel + i % 2 + i / 2 * W], dense(v[i]) + where(won, unclaimed, zero));
        unclaimed = where(won, zero, unclaimed);
      }
    });
  }

  const NormPool<T>& p;
  const int C;
  const Channels<T> channels_;
};

}  // namespace uapml::UAPML_TARGET
