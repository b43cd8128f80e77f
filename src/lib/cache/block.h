// The names of a block: its id in the pool, its place in memory and the key of its content.
#pragma once

#include <cstdint>

#include "lib/base/digest.h"

namespace kvkeep {

// Dense from zero, so that it can index a vector.
enum class BlockId : uint32_t {};

constexpr uint32_t Index(BlockId id) { return static_cast<uint32_t>(id); }

// Blocks of one size class have one size in bytes, and its slots are dense from zero.
struct BlockPlace {
  int32_t size_class = 0;
  int32_t slot = 0;

  auto operator<=>(const BlockPlace&) const = default;
};

// Equal keys mean equal bytes, in every process.
using BlockKey = Digest;

// Whose cached blocks these are, for quotas and erasure.
struct CacheOwner {
  uint32_t id = 0;
  int64_t quota_bytes = 0;  // 0 is no quota.
};

// Why a block loses its key.
enum class RemovalCause {
  kEvicted,    // For lack of room.
  kOverQuota,  // For lack of room in its owner's quota.
  kExpired,
  kDropped,  // Erased, about to be written to, or moved elsewhere.
};

// Whether the block is still worth keeping somewhere else.
constexpr bool IsEviction(RemovalCause cause) {
  return cause == RemovalCause::kEvicted || cause == RemovalCause::kOverQuota;
}

}  // namespace kvkeep
