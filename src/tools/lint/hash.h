// Short names for texts and prefixes. They never leave the process, and a collision would only
// disturb an estimate.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace kvkeep::lint {

inline uint64_t Chain(uint64_t parent, uint64_t value) {
  const uint64_t mixed = (parent ^ (parent >> 29)) * 0x9E3779B97F4A7C15 + value;
  return (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93;
}

inline uint64_t Chain(uint64_t parent, std::string_view bytes) {
  return Chain(parent, std::hash<std::string_view>()(bytes));
}

}  // namespace kvkeep::lint
