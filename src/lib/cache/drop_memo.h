// Remembers what each drop under a budget took, for longer than the blocks that it was chosen from
// may stay cached. A later request with the same prefix then needs only the blocks that survived.
// Without an entry it needs all that the drop chose from, and chooses again, with the same result.
// Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "lib/base/digest.h"

namespace kvkeep {

class DropMemo {
 public:
  // An entry takes under 256 bytes. The least recently used goes first.
  explicit DropMemo(size_t max_entries = 65536) : max_entries_(max_entries) {}

  // Empty if it is not known. Valid until the next call.
  std::span<const int32_t> Find(const Digest& key);

  // `key` is not known yet.
  void Add(const Digest& key, uint32_t owner_id, std::vector<int32_t> blocks);

  void ForgetOwner(uint32_t owner_id);
  void ForgetAll();

 private:
  struct Entry {
    Digest key;
    uint32_t owner_id;
    std::vector<int32_t> blocks;
  };

  size_t max_entries_;
  std::list<Entry> by_use_;
  std::unordered_map<Digest, std::list<Entry>::iterator, DigestHash> entries_;
};

}  // namespace kvkeep
