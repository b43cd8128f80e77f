// Joins stored blocks into as few events as their chains allow. Borrows the list of events.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kvkeep/kv_events.h"

namespace kvkeep {

inline constexpr std::array kKvMedia = {KvMedium::kPool, KvMedium::kRam, KvMedium::kDisk};

// A set of media, with a bit for each. The lowest is the fastest.
using MediaSet = uint8_t;

constexpr MediaSet BitOf(KvMedium medium) { return 1 << static_cast<int>(medium); }

class StoredRuns {
 public:
  explicit StoredRuns(std::vector<KvEvent>& events) : events_(events) {}

  // Blocks come in the order of their depth, which puts every event after its parent's.
  void Add(MediaSet media, uint64_t hash, std::optional<uint64_t> parent_hash,
           std::span<const Token> tokens);

 private:
  std::vector<KvEvent>& events_;
  // [medium] The index of the event that ends with a hash.
  std::array<std::unordered_map<uint64_t, size_t>, kKvMedia.size()> ends_;
};

}  // namespace kvkeep
