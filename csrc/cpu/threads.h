// Splits the CPU's threads into teams. Nothing here depends on the instruction set.
#pragma once

namespace uapml::cpu {

constexpr int kCacheLine = 64;

struct Barrier;

struct Member {
  int team, teams;  // which team, of how many
  int rank, size;   // which member, of how many
  Barrier* barrier;
};

// Calls body(member, data) on `threads` of torch's `pool` threads, in at most `teams` teams.
void run_teams(int pool, int threads, int teams, void (*body)(const Member&, void*), void* data);

void wait_for_team(const Member& member);

}  // namespace uapml::cpu
