// The launchers of norm_pool and conv_norm_pool.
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

inline Bands cut_into_bands(Grid grid, int rows, Index item_pixels) {
  Bands bands{rows, grid.height, int(most<Index>(item_pixels / rows / grid.width, 1))};
  bands.per_image = Divisor(ceil_div(grid.height, rows));
  bands.count = Index(grid.images) * bands.per_image.value;
  bands.items = int(ceil_div<Index>(bands.count, bands.span));
  return bands;
}

// A GPU wants enough items to fill it twice over, and so few that adding up their sums takes no
// time. The counts are those of 132 processors, and do not depend on the card.
inline Bands norm_pool_bands(const Call& call, Grid grid, int parts) {
  if (call.context.device < 0) return cut_into_bands(grid, 2, 512);
  const Bands bands = cut_into_bands(grid, 2, 128);
  const Index span = ceil_div<Index>(bands.count, most(4 * kProcessors / parts, 1));
  return span > bands.span ? cut_into_bands(grid, 2, span * 2 * grid.width) : bands;
}

// On the CPU a band has about 128 pixels, so that its convolution stays in cache. On a GPU an
// image's bands are about equal, and of up to 2,048 pixels, which 64 KB of shared memory can take.
inline Bands first_block_bands(const Call& call, Grid grid) {
  if (call.context.device < 0) return cut_into_bands(grid, 2 * most(64 / grid.width, 1), 2048);
  const Index item_pixels = most<Index>(grid.pixels() / 1024, 512);
  const int most_pairs = most(int(least<Index>(item_pixels, 2048)) / 2 / grid.width, 1);
  const int pairs = ceil_div(grid.height, 2);
  return cut_into_bands(grid, 2 * ceil_div(pairs, ceil_div(pairs, most_pairs)), item_pixels);
}

// Reads a block's large tensors, which have the dtype of the first, and notes how they lie.
template <class T>
class LargeTensors {
 public:
  LargeTensors(Call& call, Storage& storage, int channels)
      : call_(call), storage_(storage), channels_(channels) {}

  void* read(const Argument& tensor, Index rows) {
    if (!seen_) {
      storage_.narrow = tensor.kind == Argument::Kind::bfloat16;
      storage_.aligned = channels_ * (storage_.narrow ? sizeof(Bfloat16) : sizeof(T)) % 16 == 0;
      call_.require(!storage_.narrow || (sizeof(T) == 4 && call_.context.device >= 0),
                    "float32 arithmetic on a GPU for bfloat16");
      seen_ = true;
    }
    if (storage_.narrow) return note(call_.matrix<Bfloat16>(tensor, rows, channels_).data);
    return note(call_.matrix<T>(tensor, rows, channels_).data);
  }

  template <class U>
  U* note(U* data) {
    storage_.aligned &= reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
    return data;
  }

 private:
  Call& call_;
  Storage& storage_;
  const int channels_;
  bool seen_ = false;
};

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

// Reads the forward pass's outputs, or the gradient of the first; the others have none. The two
// tapes come after the former and before the latter.
template <class Problem, class T>
std::array<Argument, 2> read_block_outputs(Call& call, bool backward, Problem& p,
                                           LargeTensors<T>& large) {
  const Index cells = p.grid.pooled().pixels(), C = p.norm.channels;
  if (!backward) {
    p.y = large.read(call.next(), cells);
    p.norm.batch_mean = call.matrix<T>(call.next(), 1, C).data;
    p.norm.batch_variance = call.matrix<T>(call.next(), 1, C).data;
  }
  const std::array<Argument, 2> tapes{call.next(), call.next()};
  if (backward) {
    p.y_bar = large.read(call.next(), cells);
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
void cut_into_cells(Call& call, NormPool<T>& p) {
  p.part_size = call.context.device < 0 ? p.norm.channels : 64;
  p.parts = Divisor(ceil_div(p.norm.channels, p.part_size));
  p.bands = norm_pool_bands(call, p.grid, p.parts.value);
  p.across = Divisor(ceil_div(p.grid.width, 2));
}

template <class T>
void launch_norm_pool(Call& call, bool backward) {
  const Argument& x = call.next();
  NormPool<T> p{};
  p.grid = read_grid(call, x, -3);
  const int C = call.extent(x, -1, "channels");
  p.norm = read_norm<T>(call, p.grid, C);
  cut_into_cells(call, p);
  LargeTensors<T> large(call, p.storage, C);
  p.x = large.read(x, p.grid.pixels());
  const auto [tape, extreme] = read_block_outputs(call, backward, p, large);
  const bool record = backward || tape.size;

  const auto statistics = [&](Arena& arena) {
    p.norm.mean = arena.vector<T>(C);
    p.norm.inverse_deviation = arena.vector<T>(C);
  };
  p.extreme = p.y;
  if (record) {
    lay_over_tape<T>(call, tape, statistics);
    p.extreme = large.read(extreme, p.grid.pooled().pixels());
  }
  call.workspace([&](Arena& arena) {
    if (!record) statistics(arena);
    p.partial = arena.matrix<T>(2 * Index(p.bands.items), C);
    p.counts = arena.vector<T>(p.bands.items);
    p.weight_bar = arena.vector<T>(C);
    p.bias_bar = arena.vector<T>(C);
  });
  if (!backward) {
    if (p.norm.running_mean) return run_stages(call, p, {p.statistics, p.pool});
    return run_stages(call, p, {p.pool, p.statistics, p.normalise});
  }

  if (const Argument& x_bar = call.next()) p.x_bar = large.read(x_bar, p.grid.pixels());
  for (T** gradient : {&p.weight_bar, &p.bias_bar}) {
    if (const auto wanted = call.optional<T>(call.next(), 1, C)) *gradient = wanted.data;
  }
  run_stages(call, p, {p.sum_gradients, p.total});
  if (p.x_bar) run_stages(call, p, {p.spread});
}

// Reads the next argument as a first block's images.
template <class T>
ConvNormPool<T> read_patches(Call& call) {
  const Argument& images = call.next();
  ConvNormPool<T> p{};
  p.grid = read_grid(call, images, -2);
  p.planes = call.extent(images, -3, "image channels");
  call.require(p.planes > 0 && p.planes <= p.kMostPlanes, "1 to 4 image channels");
  p.taps = 9 * p.planes;
  p.images = call.matrix<const T>(images, p.grid.pixels(), p.planes).data;
  p.bands = first_block_bands(call, p.grid);
  p.by_plane = Divisor(p.planes);
  p.width = Divisor(p.grid.width);
  p.across = Divisor(most(p.grid.width / 2, 1));
  p.pitch = Divisor((p.grid.width + 3) / 2 * 2);
  return p;
}

// Fills patch_mean and covariance.
template <class T>
void run_patch_moments(Call& call, ConvNormPool<T>& p) {
  call.workspace([&](Arena& arena) {
    p.partial = arena.matrix<T>(Index(p.bands.items) * (p.taps + 1), p.taps);
    p.counts = arena.vector<T>(p.bands.items);
  });
  run_on_device(PatchMoments<T>{p}, call.context);
  run_stages(call, p, {p.merge});
}

// Fills totals.
template <class T>
void run_patch_gradients(Call& call, ConvNormPool<T>& p) {
  const Index sums = Index(p.taps + 1) * p.norm.channels;
  call.workspace([&](Arena& arena) { p.partial = arena.matrix<T>(p.bands.items, sums); });
  run_on_device(PatchGradients<T>{p}, call.context);
  run_stages(call, p, {p.total});
}

template <class T>
void launch_conv_norm_pool(Call& call, bool backward) {
  ConvNormPool<T> p = read_patches<T>(call);
  const Argument& filter = call.next();
  const int C = call.extent(filter, -4, "channels"), K = p.taps;
  p.norm = read_norm<T>(call, p.grid, C);
  p.rounded = call.number();
  call.number();  // whether y is narrow, which y shows too
  p.filter = call.matrix<const T>(filter, C, K);
  LargeTensors<T> large(call, p.storage, C);
  const auto [tape, winners] = read_block_outputs(call, backward, p, large);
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
    large.note(p.winners.data);
  }
  if (!backward) {
    call.workspace([&](Arena& arena) {
      if (!record) statistics(arena);
      p.covariance = arena.matrix<T>(K, K);
      p.folded = arena.matrix<T>(K + 1, C);
    });
    if (!running) run_patch_moments(call, p);
    run_stages(call, p, {p.statistics});
    return run_on_device(PatchPool<T>{p}, call.context);
  }

  call.require(!call.next(), "images that need no gradient");
  p.filter_bar = call.optional<T>(call.next(), C, K);
  p.weight_bar = call.optional<T>(call.next(), 1, C).data;
  p.bias_bar = call.optional<T>(call.next(), 1, C).data;
  call.workspace([&](Arena& arena) { p.totals = {arena.vector<T>(Index(K + 1) * C), C}; });
  run_patch_gradients(call, p);
  run_stages(call, p, {p.finish});
}

}  // namespace uapml
