// The launchers of the pieces from which Python builds a block's second derivative on the CPU.
#pragma once

#include "ops/conv_block.h"

namespace uapml {

template <class T>
ConvNormPool<T> read_cpu_patches(Call& call) {
  call.require(call.context.device < 0, "tensors on the CPU");
  return read_patches<T>(call);
}

template <class T>
void read_channels(Call& call, ConvNormPool<T>& p, const Argument& tensor) {
  p.norm.channels = call.extent(tensor, -1, "channels");
  call.require(p.norm.channels > 0, "a channel");
}

template <class U, class T>
Matrix<U> read_cells(Call& call, const ConvNormPool<T>& p, const Argument& tensor) {
  return call.matrix<U>(tensor, p.grid.pooled().pixels(), p.norm.channels);
}

template <class T>
void launch_patch_moments(Call& call) {
  ConvNormPool<T> p = read_cpu_patches<T>(call);
  call.require(p.grid.images > 0, "pixels for statistics");
  p.patch_mean = call.matrix<T>(call.next(), 1, p.taps).data;
  p.covariance = call.matrix<T>(call.next(), p.taps, p.taps);
  run_patch_moments(call, p);
}

template <class T>
ConvNormPool<T> read_folded(Call& call) {
  ConvNormPool<T> p = read_cpu_patches<T>(call);
  const Argument& folded = call.next();
  read_channels(call, p, folded);
  p.folded = call.matrix<T>(folded, p.taps + 1, p.norm.channels);
  return p;
}

template <class T>
void launch_patch_pool(Call& call) {
  ConvNormPool<T> p = read_folded<T>(call);
  p.y = read_cells<T>(call, p, call.next()).data;
  p.winners = read_cells<std::uint8_t>(call, p, call.next());
  cpu::run(PatchPool<T>{p}, call.context);
}

template <class T>
void launch_patch_select(Call& call) {
  ConvNormPool<T> p = read_folded<T>(call);
  p.winners = read_cells<std::uint8_t>(call, p, call.next());
  p.y = read_cells<T>(call, p, call.next()).data;
  cpu::run(PatchSelect<T>{p}, call.context);
}

template <class T>
void launch_patch_sums(Call& call) {
  ConvNormPool<T> p = read_cpu_patches<T>(call);
  const Argument& y_bar = call.next();
  read_channels(call, p, y_bar);
  p.y_bar = read_cells<T>(call, p, y_bar).data;
  p.winners = read_cells<std::uint8_t>(call, p, call.next());
  p.patch_mean = call.matrix<T>(call.next(), 1, p.taps).data;
  p.totals = call.matrix<T>(call.next(), p.taps + 1, p.norm.channels);
  run_patch_gradients(call, p);
}

template <class T>
void launch_norm_pool_twice(Call& call) {
  call.require(call.context.device < 0, "tensors on the CPU");
  const Argument& x = call.next();
  NormPoolTwice<T> p{};
  p.grid = read_grid(call, x, -3);
  const int C = p.norm.channels = call.extent(x, -1, "channels");
  call.require(C > 0 && p.grid.images > 0, "a channel, and pixels for statistics");
  cut_into_cells(call, p);
  const Index pixels = p.grid.pixels(), cells = p.grid.pooled().pixels();
  const auto next = [&](Index rows) { return call.matrix<T>(call.next(), rows, C).data; };
  p.x = call.matrix<T>(x, pixels, C).data;
  p.norm.weight = next(1);
  p.norm.mean = next(1);
  p.norm.inverse_deviation = next(1);
  p.y = next(cells);
  p.y_bar = next(cells);
  p.along_x = next(pixels);
  p.along_weight = next(1);
  p.along_bias = next(1);
  p.y_bar_bar = next(cells);
  p.x_bar = next(pixels);
  p.weight_bar = next(1);
  call.workspace([&](Arena& arena) {
    p.partial = arena.matrix<T>(p.kSums * Index(p.bands.items), C);
    p.factors = arena.matrix<T>(p.kFactors, C);
  });
  for (const auto stage : {p.sum_gradients, p.total, p.spread}) {
    p.stage = stage;
    cpu::run(p, call.context);
  }
}

}  // namespace uapml
