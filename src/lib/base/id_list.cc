#include "lib/base/id_list.h"

#include <sys/mman.h>

#include <memory>

namespace kvkeep {

void AdviseHugePages(void* table, size_t bytes) {
  constexpr size_t kHugeBytes = size_t{2} << 20;
  // A smaller table would gain little, and grow by much at a time.
  if (bytes < 4 * kHugeBytes || std::align(kHugeBytes, kHugeBytes, table, bytes) == nullptr) return;
  madvise(table, bytes / kHugeBytes * kHugeBytes, MADV_HUGEPAGE);
}

}  // namespace kvkeep
