// Takes the place of cuda/kernels.cu.
#include <thread>

#include "cuda/block.h"
#include "host_block.h"
#include UAPML_PART_HEADER

namespace uapml::cuda {

template <class Problem>
void run(const Problem& problem, Context& context) {
  // Two blocks at once show a race between items, and each takes several items in turn.
  const int items = Algorithm<Problem>::work(problem).items, blocks = least(items, 2);
  std::deque<BlockState> states;
  std::vector<std::thread> threads;
  for (int number = 0; number < blocks; ++number) {
    BlockState* state = &states.emplace_back(HostDevice::block_size);
    Layout layout;
    char* scratch =
        static_cast<char*>(context.allocate(scratch_bytes(problem, state->size, &layout)));
    for (int thread = 0; thread < state->size; ++thread) {
      threads.emplace_back([=, &problem] {
        // The first block lays out its scratch as in shared memory, the second as in a workspace.
        const Arena arena = number ? Arena(scratch, kRowAlignment) : Arena(scratch, layout);
        run_block(problem, HostBlock{state, thread}, number, blocks, items, arena);
      });
    }
  }
  for (auto& thread : threads) thread.join();
}

UAPML_PART(UAPML_INSTANTIATE)

}  // namespace uapml::cuda
