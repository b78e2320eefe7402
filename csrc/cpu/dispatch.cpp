#include "cpu/dispatch.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "core/backend.h"

#define UAPML_DECLARE_TARGET(name)                    \
  namespace uapml::name {                             \
  template <class Problem>                            \
  void run(const Problem& problem, Context& context); \
  }

UAPML_DECLARE_TARGET(baseline)
UAPML_DECLARE_TARGET(avx2)
UAPML_DECLARE_TARGET(avx512)

namespace uapml::cpu {
namespace {

// A position in instruction_sets(), where each set includes those before it.
std::atomic<std::size_t>& active() {
  static std::atomic<std::size_t> position{instruction_sets().size() - 1};
  return position;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef UAPML_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.emplace_back("avx2");
#endif
#ifdef UAPML_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    names.emplace_back("avx512");
  }
#endif
  return names;
}

std::string instruction_set() { return instruction_sets()[active()]; }

void set_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this processor cannot run " + name);
  active() = found - names.begin();
}

bool has_threads() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

template <class Problem>
void run(const Problem& problem, Context& context) {
  [[maybe_unused]] const std::size_t position = active();
#ifdef UAPML_AVX512
  if (position == 2) return avx512::run(problem, context);
#endif
#ifdef UAPML_X86
  if (position == 1) return avx2::run(problem, context);
#endif
  baseline::run(problem, context);
}

UAPML_CPU_PROBLEMS(UAPML_INSTANTIATE)

}  // namespace uapml::cpu
