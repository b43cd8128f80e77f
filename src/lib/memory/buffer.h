// Page-aligned memory for packed weights and scratch. Owns its bytes; move-only. Pages count as
// resident only once touched, and are huge where the system allows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace kvkeep::kernels {

class Buffer {
 public:
  Buffer() = default;
  // Throws std::bad_alloc, as a standard container would.
  explicit Buffer(int64_t size_bytes);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  struct Unmap {
    size_t size_bytes;
    void operator()(void* mapping) const;
  };

  std::unique_ptr<void, Unmap> mapping_;
  std::span<std::byte> bytes_;
};

}  // namespace kvkeep::kernels
