// Containers of dense ids, such as blocks'. They keep their links in vectors, so that a million
// blocks take no allocation each.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace kvkeep {

inline constexpr uint32_t kNoId = UINT32_MAX;

// The element at `index`, which is made if the vector is too short.
template <typename T>
T& GrowTo(std::vector<T>& values, size_t index) {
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

// A hash table, whose keys lie with the caller. It grows by one bucket at a time
// (linear hashing), so no insertion stalls a step to rehash millions of blocks.
class IdIndex {
 public:
  size_t size() const { return size_; }

  // The id with this hash that `matches` accepts, or kNoId.
  template <typename Matches>
  uint32_t Find(uint64_t hash, const Matches& matches) const {
    const uint32_t mixed = Mix(hash);
    uint32_t id = buckets_[BucketOf(mixed)];
    while (id != kNoId && (nodes_[id].hash != mixed || !matches(id))) id = nodes_[id].next;
    return id;
  }

  void Prefetch(uint64_t hash) const { __builtin_prefetch(&buckets_[BucketOf(Mix(hash))]); }

  void Insert(uint64_t hash, uint32_t id) {
    GrowTo(nodes_, id).hash = Mix(hash);
    Link(id);
    if (++size_ * kBucketsPerId > buckets_.size()) {
      for (size_t i = 0; i < kBucketsPerId; ++i) SplitBucket();
    }
  }

  void Remove(uint32_t id) {
    uint32_t* link = &buckets_[BucketOf(nodes_[id].hash)];
    while (*link != id) link = &nodes_[*link].next;
    *link = nodes_[id].next;
    --size_;
  }

 private:
  static constexpr size_t kBucketsPerId = 2;

  struct Node {
    uint32_t hash = 0;
    uint32_t next = kNoId;
  };

  static uint32_t Mix(uint64_t hash) { return (hash ^ hash >> 32) * 0x9E3779B97F4A7C15 >> 32; }

  size_t BucketOf(uint32_t hash) const {
    const size_t half = std::bit_floor(buckets_.size());
    const size_t bucket = hash & (2 * half - 1);
    return bucket < buckets_.size() ? bucket : bucket - half;
  }

  void Link(uint32_t id) {
    nodes_[id].next = std::exchange(buckets_[BucketOf(nodes_[id].hash)], id);
  }

  void SplitBucket() {
    uint32_t id = std::exchange(buckets_[buckets_.size() - std::bit_floor(buckets_.size())], kNoId);
    buckets_.push_back(kNoId);
    while (id != kNoId) Link(std::exchange(id, nodes_[id].next));
  }

  std::vector<uint32_t> buckets_{kNoId};
  std::vector<Node> nodes_;
  size_t size_ = 0;
};

}  // namespace kvkeep
