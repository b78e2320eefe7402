// A CUDA thread block made of host threads, so that sanitizers can watch the CUDA team's code.
#pragma once

#include <pthread.h>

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
  explicit BlockState(int size) : size(size), block(size), slots(size) {
    for (int warp = 0; warp < size / 32; ++warp) warps.emplace_back(32);
  }

  const int size;
  Barrier block;
  std::deque<Barrier> warps;
  std::vector<double> slots;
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
};

}  // namespace uapml
