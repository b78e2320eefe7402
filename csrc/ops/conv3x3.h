// The launcher of conv3x3.
#pragma once

#include "ops/conv_block.h"

namespace uapml {

template <class T, int Side>
void launch_winograd(Call& call, bool backward, const Argument& x, const Argument& weight,
                     Grid grid) {
  using Problem = Winograd<T, Side>;
  Problem p{};
  p.grid = grid;
  p.inputs = call.extent(x, -1, "channels");
  p.outputs = call.extent(weight, -4, "channels");
  const Index pixels = p.grid.pixels(), size = p.kPoints * Index(p.inputs) * p.outputs;
  p.x = call.matrix<const T>(x, pixels, p.inputs);
  p.weight = call.matrix<const T>(weight, p.outputs, 9 * Index(p.inputs));

  const auto run = [&](Problem& problem, typename Problem::Stage stage) {
    problem.stage = stage;
    cpu::run(problem, call.context);
  };
  const auto convolve = [&](Problem problem, typename Problem::Stage filter) {
    call.workspace([&](Arena& arena) {
      problem.transformed = arena.matrix<T>(problem.filter_row(p.kPoints), problem.outputs);
    });
    run(problem, filter);
    run(problem, p.convolve);
  };
  if (!backward) {
    p.y = call.matrix<T>(call.next(), pixels, p.outputs);
    return convolve(p, p.filter);
  }

  p.y_bar = call.matrix<const T>(call.next(), pixels, p.outputs);
  Problem reverse = p;
  std::swap(reverse.inputs, reverse.outputs);
  reverse.x = p.y_bar;
  reverse.y = call.optional<T>(call.next(), pixels, p.inputs);
  if (reverse.y) convolve(reverse, p.flipped_filter);

  p.weight_bar = call.optional<T>(call.next(), p.outputs, 9 * Index(p.inputs));
  if (!p.weight_bar) return;
  // A slab is long enough to repay adding up its sums, and a power of two shares out evenly.
  p.slabs = p.tiles() < 128 ? 1 : 2;
  while (p.slabs < 32 && p.tiles() * Side * Side >= 8192 * p.slabs) p.slabs *= 2;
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

// Unless it is `in_batch`, an image's result is the same to the bit in any batch.
template <class T>
void launch_conv3x3(Call& call, bool backward, bool in_batch) {
  call.require(call.context.device < 0, "tensors on the CPU");
  const Argument &x = call.next(), &weight = call.next();
  const Grid grid = read_grid(call, x, -3);
  // Transforming the filter costs about as much as 24 more tiles: the two sizes are level on five
  // 8 x 8 images, and the larger is 1.4x as fast on hundreds.
  const auto products = [&](auto problem) {
    problem.grid = {in_batch || backward ? grid.images : 1, grid.height, grid.width};
    return problem.kPoints * (problem.tiles() + 24);
  };
  if (products(LargeTiles<T>{}) < products(SmallTiles<T>{})) {
    return launch_winograd<T, 4>(call, backward, x, weight, grid);
  }
  launch_winograd<T, 2>(call, backward, x, weight, grid);
}

}  // namespace uapml
