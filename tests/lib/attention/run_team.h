// Runs kernels on threads of their own, for tests and benchmarks.
#pragma once

#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "lib/attention/team.h"

namespace kvkeep::kernels {

inline void RunTeam(int32_t threads, const std::function<void(Worker)>& body) {
  Team team;
  std::vector<std::jthread> others;
  for (int32_t i = 1; i < threads; ++i) others.emplace_back(body, Worker(team, i, threads));
  body(Worker(team, 0, threads));
}

}  // namespace kvkeep::kernels
