// A CUDA thread block made of host threads, so that sanitizers can watch the CUDA team's code.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

namespace uapml {

struct HostDevice {
  static inline int block_size = 64;
  static inline bool skip_barriers = false;  // to show that a missing barrier is noticed
};

class Barrier {
 public:
  explicit Barrier(int threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

struct BlockState {
  explicit BlockState(int size) : size(size), block(size), slots(size), factors(size) {
    for (int warp = 0; warp < size / 32; ++warp) warps.emplace_back(32);
  }

  const int size;
  Barrier block;
  std::deque<Barrier> warps;
  std::vector<double> slots;
  std::vector<std::array<float, 6>> factors;
};

struct HostBlock {
  static constexpr bool kSpans = true;

  BlockState* state;
  int thread;

  int rank() const { return thread; }
  int size() const { return state->size; }
  void sync() const {
    if (!HostDevice::skip_barriers) state->block.wait();
  }
  void sync_warp() const { state->warps[thread / 32].wait(); }

  // Unlike a real shuffle, this also orders the warp's other reads and writes.
  template <class T>
  T exchange(T value, int mask) const {
    state->slots[thread] = value;
    sync_warp();
    const T other = T(state->slots[thread ^ mask]);
    sync_warp();
    return other;
  }

  // The tensor cores' product, with the lanes' elements that cuda/tensor_cores.h lists.
  void add_product(const float* a, const float* b, float* sums) const {
    const auto* warp = &state->factors[thread / 32 * 32];
    const int g = thread % 32 / 4, t = thread % 4;
    std::copy_n(b, 2, std::copy_n(a, 4, state->factors[thread].begin()));
    sync_warp();
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 8; ++k) {
        sums[i] +=
            warp[4 * g + k % 4][i / 2 + k / 4 * 2] * warp[4 * (2 * t + i % 2) + k % 4][4 + k / 4];
      }
    }
    sync_warp();
  }
};

}  // namespace uapml
