// Invariant checks, which stay on in release builds.
#pragma once

namespace kvkeep {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace kvkeep

#define KVKEEP_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::kvkeep::CheckFailed(#condition, __FILE__, __LINE__))
