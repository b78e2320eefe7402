#include "cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

namespace uapml::cpu {

struct alignas(kCacheLine) Barrier {
  std::atomic<int> waiting{0};
  std::atomic<unsigned> round{0};
};

#ifdef _OPENMP
namespace {

// A forked child inherits the record of its parent's OpenMP pool but not the threads, and a
// parallel region would wait for them forever.
thread_local bool has_pool = false, lost_pool = false;
[[maybe_unused]] const int watches_forks =
    pthread_atfork(nullptr, nullptr, [] { lost_pool = has_pool; });

}  // namespace
#endif

void run_teams([[maybe_unused]] int pool, [[maybe_unused]] int threads, [[maybe_unused]] int teams,
               void (*body)(const Member&, void*), void* data) {
#ifdef _OPENMP
  if (threads > 1 && !lost_pool) {
    has_pool = true;
    std::vector<Barrier> barriers(teams);
    // The whole pool, even if some of it stays idle: GCC's runtime ends the threads that a region
    // leaves out, and torch's next op would have to start them again.
#pragma omp parallel num_threads(pool)
    {
      // OpenMP may grant fewer threads than it was asked for.
      const int granted = std::min(threads, omp_get_num_threads()),
                count = std::min(teams, granted);
      const int size = granted / count, team = omp_get_thread_num() / size;
      if (team < count)
        body({team, count, omp_get_thread_num() % size, size, &barriers[team]}, data);
    }
    return;
  }
#endif
  body({0, 1, 0, 1, nullptr}, data);
}

// OpenMP has no barrier for part of a parallel region.
void wait_for_team(const Member& member) {
  Barrier& barrier = *member.barrier;
  const unsigned round = barrier.round.load(std::memory_order_relaxed);
  if (barrier.waiting.fetch_add(1, std::memory_order_acq_rel) + 1 == member.size) {
    barrier.waiting.store(0, std::memory_order_relaxed);
    barrier.round.store(round + 1, std::memory_order_release);
    return;
  }
  constexpr int kSpins = 1 << 14;
  for (int spins = 0; barrier.round.load(std::memory_order_acquire) == round;) {
    if (spins < kSpins) {
      ++spins;
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace uapml::cpu
