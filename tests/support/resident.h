// Which pages of page-aligned memory the system has supplied.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "lib/base/check.h"

namespace kvkeep {

inline int64_t ResidentBytes(std::span<std::byte> memory) {
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(memory.size() / page_bytes);
  KVKEEP_CHECK(mincore(memory.data(), memory.size(), pages.data()) == 0);
  return page_bytes * std::ranges::count_if(pages, [](unsigned char page) { return page & 1; });
}

inline bool CanPrefault() { return madvise(nullptr, 0, /*MADV_POPULATE_WRITE*/ 23) == 0; }

// Gives another thread ten seconds to make it so.
inline bool BecomesResident(std::span<std::byte> memory) {
  for (int i = 0; i < 5000 && ResidentBytes(memory) < std::ssize(memory); ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return ResidentBytes(memory) == std::ssize(memory);
}

}  // namespace kvkeep
