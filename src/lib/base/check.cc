#include "lib/base/check.h"

#include <cstdio>
#include <cstdlib>

namespace kvkeep {

void CheckFailed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "kvkeep: %s:%d: broken invariant: %s\n", file, line, condition);
  std::abort();
}

}  // namespace kvkeep
