// The scores of prompts' tokens (PromptScorer), a block's worth to an entry. They are far smaller
// than the logits behind them, which the cache does not keep. Keys derive from chain keys, so no
// scope can meet another's. The least recently used go first. Not thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "lib/base/digest.h"
#include "lib/base/instant.h"

namespace kvkeep {

class ScoreMemo {
 public:
  explicit ScoreMemo(int64_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Empty if they are not known. Valid until the next call. `now` never decreases.
  std::span<const float> Use(const Digest& key, Instant now);
  void Add(const Digest& key, uint32_t owner_id, std::span<const float> scores, Instant now);

  void ForgetUnusedSince(Instant cutoff);
  void ForgetOwner(uint32_t owner_id);
  void ForgetAll() { ForgetUnusedSince(Instant::max()); }

 private:
  struct Entry {
    int64_t bytes() const;

    Digest key;
    uint32_t owner_id;
    Instant used_at;
    std::vector<float> scores;
  };
  using Order = std::list<Entry>;  // The least recently used first.

  Order::iterator Remove(Order::iterator entry);

  const int64_t capacity_bytes_;
  int64_t bytes_ = 0;
  Order order_;
  std::unordered_map<Digest, Order::iterator, DigestHash> entries_;
};

}  // namespace kvkeep
