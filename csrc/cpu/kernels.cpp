// Runs the algorithms on CPU teams. Compiled once for each instruction set and UAPML_PART.
#include "cpu/team.h"
#include UAPML_PART_HEADER

namespace uapml::UAPML_TARGET {
namespace {

// Waking a thread costs about as much as this many multiply-adds, and a barrier's cache misses
// about as much as the second number.
constexpr double kThreadCost = 1e5, kBarrierCost = 3e4;

template <class Problem>
struct Launch {
  const Problem& problem;
  int items, group;
  char* scratch;
  Index scratch_bytes;
};

template <class Problem, class T>
void run_member(const cpu::Member& member, void* data) {
  const auto& launch = *static_cast<const Launch<Problem>*>(data);
  Arena arena(launch.scratch + member.team * launch.scratch_bytes, cpu::kCacheLine);
  const Algorithm<Problem> algorithm(launch.problem, launch.group, arena);
  Team<T> team(member);
  const int begin = int(Index(launch.items) * member.team / member.teams);
  const int end = int(Index(launch.items) * (member.team + 1) / member.teams);
  for (int first = begin; first < end; first += launch.group) {
    algorithm.run(team, first, least(launch.group, end - first));
  }
}

// The number of teams that finishes soonest. Small items get a thread each; large ones, when too
// few to share out evenly, get several.
int choose_teams(const Work& work, int threads) {
  int best = 1;
  double best_time = 0;
  for (int teams = 1; teams <= least(threads, work.items); ++teams) {
    const int size = threads / teams;
    const double item =
        size == 1 ? work.item_cost : 1.15 * work.item_cost / size + work.barriers * kBarrierCost;
    const double time = ceil_div(work.items, teams) * item;
    if (teams == 1 || time <= best_time) best = teams, best_time = time;
  }
  return best;
}

}  // namespace

template <class T, class Problem>
void run_teams(const Problem& problem, Context& context) {
  const Work work = Algorithm<Problem>::work(problem);
  if (work.items == 0) return;
  int threads = int(least<double>(context.threads, 1 + work.items * work.item_cost / kThreadCost));
  const int teams = choose_teams(work, threads);
  if (work.item_cost < 3.0 * work.barriers * kBarrierCost) threads = teams;
  const int group = least(work.group, ceil_div(work.items, teams));

  Arena measure(nullptr, cpu::kCacheLine);
  [[maybe_unused]] const Algorithm<Problem> layout(problem, group, measure);
  Launch<Problem> launch{problem, work.items, group,
                         static_cast<char*>(context.allocate(teams * measure.used())),
                         measure.used()};
  cpu::run_teams(context.threads, threads, teams, run_member<Problem, T>, &launch);
}

template <template <class> class Problem, class T>
T number_of(const Problem<T>&);
template <class T, int Side>
T number_of(const Winograd<T, Side>&);

template <class Problem>
void run(const Problem& problem, Context& context) {
  run_teams<decltype(number_of(problem))>(problem, context);
}

UAPML_PART(UAPML_INSTANTIATE)

}  // namespace uapml::UAPML_TARGET
