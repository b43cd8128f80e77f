// Containers of dense ids, such as blocks'. They keep their links in vectors, so that a million
// blocks take no allocation each.
#pragma once

#include <algorithm>
#include <array>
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
    larger.reserve(std::max(2 * values.size(), index + 1));
    AdviseHugePages(static_cast<void*>(larger.data()), larger.capacity() * sizeof(T));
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
// caches about once.
class IdIndex {
 public:
  size_t size() const { return size_; }

  // The id with this hash that `matches` accepts, or kNoId.
  template <typename Matches>
  uint32_t Find(uint64_t hash, const Matches& matches) const {
    const uint32_t tag = TagOf(hash);
    for (size_t at = Wrap(tag);; at = Wrap(at + 1)) {
      const Slot slot = slots_[at];
      if (slot.id == kNoId || (slot.tag == tag && !IsLeaving(hash, slot.id) && matches(slot.id))) {
        return slot.id;
      }
    }
  }

  void Prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[Wrap(TagOf(hash))]); }

  void Insert(uint64_t hash, uint32_t id) {
    ++size_;
    if (auto* const left = std::ranges::find(leaving_, Leaver{hash, id}); left != leaving_.end()) {
      *left = {};
      return;
    }
    if (2 * size_ > slots_.size()) {
      const std::vector<Slot> smaller = std::exchange(slots_, {});
      GrowTo(slots_, 2 * smaller.size() - 1);
      for (const Slot slot : smaller) {
        if (slot.id != kNoId) Place(slot);
      }
    }
    Place({TagOf(hash), id});
  }

  // Its slot is cleared a few removals later, by when that has been fetched.
  void Remove(uint64_t hash, uint32_t id) {
    Prefetch(hash);
    --size_;
    const Leaver due = std::exchange(leaving_[removals_++ % leaving_.size()], {hash, id});
    if (due.id != kNoId) Erase(due.hash, due.id);
  }

 private:
  struct Slot {
    uint32_t tag = 0;
    uint32_t id = kNoId;
  };

  struct Leaver {
    uint64_t hash = 0;
    uint32_t id = kNoId;

    bool operator==(const Leaver&) const = default;
  };

  bool IsLeaving(uint64_t hash, uint32_t id) const {
    return std::ranges::find(leaving_, Leaver{hash, id}) != leaving_.end();
  }

  void Place(Slot slot) {
    size_t at = Wrap(slot.tag);
    while (slots_[at].id != kNoId) at = Wrap(at + 1);
    slots_[at] = slot;
  }

  void Erase(uint64_t hash, uint32_t id) {
    const uint32_t tag = TagOf(hash);
    size_t hole = Wrap(tag);
    while (slots_[hole].id != id || slots_[hole].tag != tag) hole = Wrap(hole + 1);
    // A later slot moves into the hole, unless that is before where its search begins.
    for (size_t at = Wrap(hole + 1); slots_[at].id != kNoId; at = Wrap(at + 1)) {
      if (Wrap(at - slots_[at].tag) >= Wrap(at - hole)) {
        slots_[hole] = slots_[at];
        hole = at;
      }
    }
    slots_[hole] = {};
  }

  static uint32_t TagOf(uint64_t hash) { return (hash ^ hash >> 32) * 0x9E3779B97F4A7C15 >> 32; }
  size_t Wrap(size_t at) const { return at & (slots_.size() - 1); }

  // A power of two, and at least twice the size. So some are vacant even beside those that are
  // leaving.
  std::vector<Slot> slots_ = std::vector<Slot>(16);
  size_t size_ = 0;
  std::array<Leaver, 4> leaving_{};
  size_t removals_ = 0;
};

}  // namespace kvkeep
