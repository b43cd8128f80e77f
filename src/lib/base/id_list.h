// Containers of dense ids, such as blocks'. They keep their links in vectors, so that a million
// blocks take no allocation each.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

namespace kvkeep {

inline constexpr uint32_t kNoId = UINT32_MAX;

// For the whole huge pages in a large table, where a read would otherwise miss the TLB too.
void AdviseHugePages(void* table, size_t bytes);

// The element at `index`, which is made if the vector is too short.
template <typename T>
T& GrowTo(std::vector<T>& values, size_t index) {
  if (index >= values.capacity()) {
    std::vector<T> larger;
    larger.reserve(2 * index + 1);
    AdviseHugePages(larger.data(), larger.capacity() * sizeof(T));
    larger.insert(larger.end(), std::move_iterator(values.begin()),
                  std::move_iterator(values.end()));
    values = std::move(larger);
  }
  if (index >= values.size()) values.resize(index + 1);
  return values[index];
}

// A doubly linked list. Several may share one vector of links.
class IdList {
 public:
  struct Link {
    uint32_t previous = kNoId;
    uint32_t next = kNoId;
  };

  bool empty() const { return front_ == kNoId; }
  uint32_t front() const { return front_; }
  uint32_t back() const { return back_; }

  void PushBack(std::vector<Link>& links, uint32_t id) {
    GrowTo(links, id) = {.previous = back_};
    (empty() ? front_ : links[back_].next) = id;
    back_ = id;
  }

  void Remove(std::vector<Link>& links, uint32_t id) {
    const auto [previous, next] = links[id];
    (previous == kNoId ? front_ : links[previous].next) = next;
    (next == kNoId ? back_ : links[next].previous) = previous;
  }

 private:
  uint32_t front_ = kNoId;
  uint32_t back_ = kNoId;
};

// A hash table, whose keys lie with the caller. It probes linearly, so a call misses the CPU's
// caches about once. Its shards grow one at a time, so no insertion stalls a step to rehash
// millions of ids.
class IdIndex {
 public:
  size_t size() const { return size_; }

  // The id with this hash that `matches` accepts, or kNoId.
  template <typename Matches>
  uint32_t Find(uint64_t hash, const Matches& matches) const {
    const auto [shard, tag] = Split(hash);
    const Shard& in = shards_[shard];
    if (in.slots.empty()) return kNoId;
    size_t at = in.Wrap(tag);
    while (in.slots[at].id != kNoId &&
           (in.slots[at].tag != tag || IsLeaving(hash, in.slots[at].id) ||
            !matches(in.slots[at].id))) {
      at = in.Wrap(at + 1);
    }
    return in.slots[at].id;
  }

  void Prefetch(uint64_t hash) const {
    const auto [shard, tag] = Split(hash);
    const Shard& in = shards_[shard];
    if (!in.slots.empty()) __builtin_prefetch(&in.slots[in.Wrap(tag)]);
  }

  void Insert(uint64_t hash, uint32_t id) {
    ++size_;
    if (auto* const left = std::ranges::find(leaving_, Leaver{hash, id}); left != leaving_.end()) {
      *left = {};
      return;
    }
    const auto [shard, tag] = Split(hash);
    Shard& in = shards_[shard];
    if (2 * ++in.size > in.slots.size()) {
      for (const Slot slot :
           std::exchange(in.slots, std::vector<Slot>(std::bit_ceil(2 * in.size)))) {
        if (slot.id != kNoId) in.Place(slot);
      }
    }
    in.Place({tag, id});
  }

  // Its slot is cleared a few removals later, by when that has been fetched.
  void Remove(uint64_t hash, uint32_t id) {
    Prefetch(hash);
    --size_;
    const Leaver due = std::exchange(leaving_[removals_++ % leaving_.size()], {hash, id});
    if (due.id != kNoId) Erase(due.hash, due.id);
  }

 private:
  static constexpr int kShardBits = 8;

  struct Slot {
    uint32_t tag = 0;
    uint32_t id = kNoId;
  };

  struct Shard {
    size_t Wrap(size_t at) const { return at & (slots.size() - 1); }

    void Place(Slot slot) {
      size_t at = Wrap(slot.tag);
      while (slots[at].id != kNoId) at = Wrap(at + 1);
      slots[at] = slot;
    }

    std::vector<Slot> slots;  // None, or a power of two that is at least twice the size.
    size_t size = 0;
  };

  struct Leaver {
    uint64_t hash = 0;
    uint32_t id = kNoId;

    bool operator==(const Leaver&) const = default;
  };

  bool IsLeaving(uint64_t hash, uint32_t id) const {
    return std::ranges::find(leaving_, Leaver{hash, id}) != leaving_.end();
  }

  void Erase(uint64_t hash, uint32_t id) {
    const auto [shard, tag] = Split(hash);
    Shard& in = shards_[shard];
    size_t hole = in.Wrap(tag);
    while (in.slots[hole].id != id || in.slots[hole].tag != tag) hole = in.Wrap(hole + 1);
    // A later slot moves into the hole, unless that is before where its search begins.
    for (size_t at = in.Wrap(hole + 1); in.slots[at].id != kNoId; at = in.Wrap(at + 1)) {
      if (in.Wrap(at - in.slots[at].tag) >= in.Wrap(at - hole)) {
        in.slots[hole] = in.slots[at];
        hole = at;
      }
    }
    in.slots[hole] = {};
    --in.size;
  }

  static std::pair<size_t, uint32_t> Split(uint64_t hash) {
    const uint64_t mixed = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
    return {mixed >> (64 - kShardBits), static_cast<uint32_t>(mixed >> (32 - kShardBits))};
  }

  std::vector<Shard> shards_ = std::vector<Shard>(size_t{1} << kShardBits);
  size_t size_ = 0;
  std::array<Leaver, 4> leaving_{};
  size_t removals_ = 0;
};

}  // namespace kvkeep
