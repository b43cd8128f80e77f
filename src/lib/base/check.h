// Invariant checks, which stay on in release builds: a cache that is wrong must stop, not answer.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace kvkeep {

[[noreturn, gnu::cold]] inline void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "kvkeep: %s:%d: broken invariant: %s\n", file, line, condition);
  std::abort();
}

}  // namespace kvkeep

#define KVKEEP_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::kvkeep::CheckFailed(#condition, __FILE__, __LINE__))
