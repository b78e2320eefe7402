// The launchers of norm_pool, conv_norm_pool and conv3x3.
#pragma once

#include <array>

#include "ops/call.h"

namespace uapml {

template <class Problem>
void run_stages(Call& call, Problem& p, std::initializer_list<typename Problem::Stage> stages) {
  for (const auto stage : stages) {
    p.stage = stage;
    run_on_device(p, call.context);
  }
}

template <class T>
void sum_rows(Call& call, int rows, std::initializer_list<typename SumTasks<T>::Sum> list) {
  SumTasks<T> sums{rows};
  for (const auto& sum : list) sums.sums[sums.sum_count++] = sum;
  run_on_device(sums, call.context);
}

// `first` is the axis of the height, counted from the last.
inline Grid read_grid(Call& call, const Argument& x, int first) {
  const Grid grid{call.extent(x, -4, "images"), call.extent(x, first, "rows"),
                  call.extent(x, first + 1, "columns")};
  call.require(grid.height > 0 && grid.width > 0, "images that have pixels");
  call.require(double(grid.images) * grid.height * grid.width < 0x1p34, "fewer than 2^34 pixels");
  return grid;
}

inline Bands cut_into_bands(Grid grid, int rows, int item_pixels) {
  Bands bands{rows, ceil_div(grid.height, rows), most(item_pixels / rows / grid.width, 1)};
  bands.count = Index(grid.images) * bands.per_image;
  bands.items = int(ceil_div<Index>(bands.count, bands.span));
  return bands;
}

template <class T>
Norm<T> read_norm(Call& call, Grid grid, int channels) {
  Norm<T> norm{channels};
  norm.weight = call.matrix<const T>(call.next(), 1, channels).data;
  norm.bias = call.matrix<const T>(call.next(), 1, channels).data;
  const Argument &mean = call.next(), &variance = call.next();
  if (mean) {
    norm.running_mean = call.matrix<const T>(mean, 1, channels).data;
    norm.running_variance = call.matrix<const T>(variance, 1, channels).data;
  }
  norm.epsilon = T(call.number());
  call.require(channels > 0 && (mean || grid.images > 0), "a channel, and pixels for statistics");
  return norm;
}

// Reads the forward pass's outputs, or the gradient of the first; the others have none. The tapes
// come after the former and before the latter.
template <std::size_t Tapes, class Problem>
std::array<Argument, Tapes> read_block_outputs(Call& call, bool backward, Problem& p) {
  using T = decltype(p.norm.epsilon);
  const Index cells = p.grid.pooled().pixels(), C = p.norm.channels;
  if (!backward) {
    p.y = call.matrix<T>(call.next(), cells, C);
    p.norm.batch_mean = call.matrix<T>(call.next(), 1, C).data;
    p.norm.batch_variance = call.matrix<T>(call.next(), 1, C).data;
  }
  std::array<Argument, Tapes> tapes;
  for (Argument& tape : tapes) tape = call.next();
  if (backward) {
    p.y_bar = call.matrix<const T>(call.next(), cells, C);
    call.next(), call.next();
  }
  return tapes;
}

// Lays `lay_out(arena)` over the tape, whose size ops/conv_block.py has worked out.
template <class T, class F>
void lay_over_tape(Call& call, const Argument& tape, F lay_out) {
  Arena arena(tape.data, 0);
  lay_out(arena);
  call.matrix<T>(tape, 1, arena.used() / Index(sizeof(T)));
}

template <class T>
void launch_norm_pool(Call& call, bool backward) {
  const Argument& x = call.next();
  NormPool<T> p{};
  p.grid = read_grid(call, x, -3);
  const int C = call.extent(x, -1, "channels");
  p.bands = cut_into_bands(p.grid, 2, 512);
  p.norm = read_norm<T>(call, p.grid, C);
  p.x = call.matrix<const T>(x, p.grid.pixels(), C);
  const auto [tape] = read_block_outputs<1>(call, backward, p);
  const bool record = backward || tape.size, running = p.norm.running_mean;

  const auto statistics = [&](Arena& arena) {
    p.norm.mean = arena.vector<T>(C);
    p.norm.inverse_deviation = arena.vector<T>(C);
  };
  p.extreme = p.y;
  if (record) {
    lay_over_tape<T>(call, tape, [&](Arena& arena) {
      statistics(arena);
      p.extreme = arena.matrix<T>(p.grid.pooled().pixels(), C);
    });
  }
  call.workspace([&](Arena& arena) {
    if (!record) statistics(arena);
    p.partial = arena.matrix<T>(2 * Index(p.bands.items), C);
    p.counts = arena.vector<T>(p.bands.items);
    p.weight_bar = arena.vector<T>(C);
    p.bias_bar = arena.vector<T>(C);
  });
  if (!backward) {
    if (running) return run_stages(call, p, {p.statistics, p.pool});
    return run_stages(call, p, {p.pool, p.statistics, p.normalise});
  }

  p.x_bar = call.optional<T>(call.next(), p.grid.pixels(), C);
  for (T** gradient : {&p.weight_bar, &p.bias_bar}) {
    if (const auto wanted = call.optional<T>(call.next(), 1, C)) *gradient = wanted.data;
  }
  run_stages(call, p, {p.sum_gradients});
  sum_rows<T>(call, p.bands.items,
              {{p.partial.every(2), p.weight_bar, C}, {p.partial.from(1).every(2), p.bias_bar, C}});
  if (p.x_bar) run_stages(call, p, {p.spread});
}

template <class T>
void launch_conv_norm_pool(Call& call, bool backward) {
  const Argument &images = call.next(), &filter = call.next();
  ConvNormPool<T> p{};
  p.grid = read_grid(call, images, -2);
  p.planes = call.extent(images, -3, "image channels");
  call.require(p.planes > 0 && p.planes <= 64, "1 to 64 image channels");
  const int C = call.extent(filter, -4, "channels"), K = p.taps = 9 * p.planes;
  // Bands of about 128 pixels, whose convolution stays in cache.
  p.bands = cut_into_bands(p.grid, 2 * most(64 / p.grid.width, 1), 2048);
  p.norm = read_norm<T>(call, p.grid, C);
  p.images = call.matrix<const T>(images, p.grid.pixels(), p.planes).data;
  p.filter = call.matrix<const T>(filter, C, K);
  const auto [tape, winners] = read_block_outputs<2>(call, backward, p);
  const bool record = backward || tape.size, running = p.norm.running_mean;

  const auto statistics = [&](Arena& arena) {
    p.norm.mean = arena.vector<T>(C);
    p.norm.inverse_deviation = arena.vector<T>(C);
    p.transposed = arena.matrix<T>(K, C);
    p.covariance_filter = arena.matrix<T>(K, C);
    p.patch_mean = arena.vector<T>(K);
  };
  if (record) {
    lay_over_tape<T>(call, tape, statistics);
    p.winners = call.matrix<std::uint8_t>(winners, p.grid.pooled().pixels(), C);
  }
  const Index items = p.bands.items, sums = Index(K + 1) * C;
  if (!backward) {
    call.workspace([&](Arena& arena) {
      if (!record) statistics(arena);
      p.partial = arena.matrix<T>(running ? 0 : items * (K + 1), K);
      p.counts = arena.vector<T>(items);
      p.folded = arena.matrix<T>(K + 1, C);
    });
    if (!running) run_stages(call, p, {p.moments});
    return run_stages(call, p, {p.statistics, p.pool});
  }

  call.require(!call.next(), "images that need no gradient");
  p.filter_bar = call.optional<T>(call.next(), C, K);
  p.weight_bar = call.optional<T>(call.next(), 1, C).data;
  p.bias_bar = call.optional<T>(call.next(), 1, C).data;
  call.workspace([&](Arena& arena) {
    p.partial = arena.matrix<T>(items, sums);
    p.totals = {arena.vector<T>(sums), C};
  });
  run_stages(call, p, {p.sum_gradients});
  sum_rows<T>(call, p.bands.items, {{p.partial, p.totals.data, sums}});
  run_stages(call, p, {p.finish});
}

template <class T>
void launch_conv3x3(Call& call, bool backward) {
  call.require(call.context.device < 0, "tensors on the CPU");
  const Argument &x = call.next(), &weight = call.next();
  Winograd<T> p{};
  p.grid = read_grid(call, x, -3);
  p.inputs = call.extent(x, -1, "channels");
  p.outputs = call.extent(weight, -4, "channels");
  const Index pixels = p.grid.pixels(), size = 16 * Index(p.inputs) * p.outputs;
  p.x = call.matrix<const T>(x, pixels, p.inputs);
  p.weight = call.matrix<const T>(weight, p.outputs, 9 * Index(p.inputs));

  const auto run = [&](Winograd<T>& problem, typename Winograd<T>::Stage stage) {
    problem.stage = stage;
    cpu::run(problem, call.context);
  };
  const auto convolve = [&](Winograd<T> problem, typename Winograd<T>::Stage filter) {
    call.workspace([&](Arena& arena) {
      problem.transformed = arena.matrix<T>(problem.filter_row(16), problem.outputs);
    });
    run(problem, filter);
    run(problem, p.convolve);
  };
  if (!backward) {
    p.y = call.matrix<T>(call.next(), pixels, p.outputs);
    return convolve(p, p.filter);
  }

  p.y_bar = call.matrix<const T>(call.next(), pixels, p.outputs);
  Winograd<T> reverse = p;
  std::swap(reverse.inputs, reverse.outputs);
  reverse.x = p.y_bar;
  reverse.y = call.optional<T>(call.next(), pixels, p.inputs);
  if (reverse.y) convolve(reverse, p.flipped_filter);

  p.weight_bar = call.optional<T>(call.next(), p.outputs, 9 * Index(p.inputs));
  if (!p.weight_bar) return;
  // A slab is long enough to repay adding up its sums, and a power of two shares out evenly.
  p.slabs = p.tiles() < 128 ? 1 : 2;
  while (p.slabs < 32 && p.tiles() >= 2048 * p.slabs) p.slabs *= 2;
  T* total = nullptr;
  call.workspace([&](Arena& arena) {
    p.transformed = arena.matrix<T>(p.slabs, size);
    total = arena.vector<T>(size);
  });
  run(p, p.correlate);
  sum_rows<T>(call, p.slabs, {{p.transformed, total, size}});
  p.transformed = {total, p.inputs};
  run(p, p.filter_gradient);
}

}  // namespace uapml
