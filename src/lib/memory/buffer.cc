#include "lib/memory/buffer.h"

#include <sys/mman.h>

#include <new>

namespace kvkeep::kernels {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

}  // namespace

Buffer::Buffer(int64_t size_bytes) {
  // mmap aligns only to small pages, so it maps enough for an aligned run. The excess is never
  // touched.
  size_t space = size_bytes + kHugePageBytes;
  void* start = mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {start, Unmap{space}};
  std::align(kHugePageBytes, size_bytes, start, space);
#ifdef MADV_HUGEPAGE
  madvise(start, size_bytes, MADV_HUGEPAGE);  // Only advice: small pages work too.
#endif
  bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(size_bytes)};
}

void Buffer::Unmap::operator()(void* mapping) const { munmap(mapping, size_bytes); }

}  // namespace kvkeep::kernels
