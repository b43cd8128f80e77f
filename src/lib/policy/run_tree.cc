#include "lib/policy/run_tree.h"

#include <algorithm>
#include <utility>

namespace kvkeep {
namespace {

constexpr size_t kGhostsPerHeldKey = 2;

// A run this long leaves its first key behind when it is forgotten. Without such samples, a loop
// over more keys than are remembered would never be seen to come round.
constexpr int32_t kMinSampledKeys = 32;
constexpr size_t kKeysPerSample = 16;

// How many keys ahead the index is fetched.
constexpr size_t kPrefetchKeys = 8;

// Null if the run has none, or if its id has been given to another key.
template <typename Key>
Key* ParentKey(std::vector<Key>& keys, const RunTree::Node& node) {
  const bool is_there = node.parent != kNoId && keys[node.parent].hash == node.parent_hash;
  return is_there ? &keys[node.parent] : nullptr;
}

}  // namespace

RunTree::RunTree(size_t min_keys) : min_keys_(min_keys), nodes_(kExpectedRun + 1) {
  for (size_t run = 0; run < nodes_.size(); ++run) runs_.Open({});
}

KeyId RunTree::Find(uint64_t hash) const {
  return index_.Find(hash, [&](KeyId each) { return keys_[each].hash == hash; });
}

void RunTree::FindOrAdd(std::span<const uint64_t> hashes, std::vector<KeyId>& ids) {
  for (size_t i = 0; i < std::min(kPrefetchKeys, hashes.size()); ++i) index_.Prefetch(hashes[i]);
  for (size_t i = 0; i < hashes.size(); ++i) {
    if (i + kPrefetchKeys < hashes.size()) index_.Prefetch(hashes[i + kPrefetchKeys]);
    const KeyId found = Find(hashes[i]);
    ids.push_back(found != kNoId ? found : Add(hashes[i], /*is_indexed=*/true));
  }
}

KeyId RunTree::Before(KeyId id) const {
  const KeyId in_run = key_links_[id].next;
  return in_run != kNoId ? in_run : ParentOf(run_of(id));
}

KeyId RunTree::ParentOf(uint32_t run) const {
  const Node& node = nodes_[run];
  const bool is_there =
      node.parent != kNoId && keys_[node.parent].hash == node.parent_hash && is_known(node.parent);
  return is_there ? node.parent : kNoId;
}

uint32_t RunTree::OpenRun(const RunTraits& traits, std::span<const KeyId> ids, KeyId parent,
                          size_t depth) {
  const uint32_t run = runs_.Open(traits);
  GrowTo(nodes_, run) = {};
  SetParent(run, parent);
  to_forget_.PushBack(run_links_, run);
  for (const KeyId id : ids) Leave(id);
  for (size_t i = ids.size(); i-- > 0;) Join(ids[i], run, static_cast<uint32_t>(depth + i));
  return run;
}

void RunTree::CloseRun(uint32_t run) {
  (nodes_[run].is_sample ? samples_ : to_forget_).Remove(run_links_, run);
  if (nodes_[run].is_sample) --num_samples_;
  runs_.Close(run);
}

void RunTree::SetParent(uint32_t run, KeyId parent) {
  Node& node = nodes_[run];
  for (size_t tier = 0; tier < kCacheTiers; ++tier) {
    if (node.candidates[tier] == 0) continue;
    if (Key* before = ParentKey(keys_, node); before != nullptr && before->branches[tier] > 0) {
      --before->branches[tier];
    }
    if (parent != kNoId) ++keys_[parent].branches[tier];
  }
  node.parent = parent;
  if (parent != kNoId) node.parent_hash = keys_[parent].hash;
}

KeyId RunTree::Hold(CacheTier tier, uint64_t hash) {
  KeyId id = Find(hash);
  if (id == kNoId || is_held(id, tier)) {
    id = Add(hash, /*is_indexed=*/id == kNoId);
    Join(id, kLooseRun, --loose_depth_);
  }
  if (!is_held(id)) ++held_keys_;
  ++held_in_[static_cast<size_t>(tier)];
  keys_[id].held_by |= Bit(tier);
  return id;
}

void RunTree::Release(CacheTier tier, KeyId id) {
  keys_[id].held_by &= ~Bit(tier);
  --held_in_[static_cast<size_t>(tier)];
  if (is_held(id)) return;
  --held_keys_;
  if (!is_known(id)) Forget(id);
}

void RunTree::Expect(KeyId id) {
  if (is_known(id)) return;
  Leave(id);
  Join(id, kExpectedRun, --loose_depth_);
}

void RunTree::AddCandidate(CacheTier tier, KeyId id) {
  keys_[id].candidate_in |= Bit(tier);
  Count(static_cast<size_t>(tier), id);
}

void RunTree::RemoveCandidate(CacheTier tier, KeyId id) {
  Uncount(static_cast<size_t>(tier), id);
  keys_[id].candidate_in &= ~Bit(tier);
}

uint32_t RunTree::Trim() {
  const auto held = static_cast<size_t>(held_keys_);
  const size_t ghosts = keys_.size() - free_keys_.size() - held;
  const size_t limit = std::max(min_keys_, kGhostsPerHeldKey * held);
  const bool drops_sample = num_samples_ > limit / kKeysPerSample;
  if (!drops_sample && (ghosts <= limit + num_samples_ || to_forget_.empty())) return kNoId;

  IdList& list = drops_sample ? samples_ : to_forget_;
  const uint32_t run = list.front();
  Node& node = nodes_[run];
  const int32_t size = node.size;
  const KeyId head = node.keys.back();
  const bool keeps_sample = size >= kMinSampledKeys && !is_held(head);
  for (KeyId next = node.keys.front(); next != kNoId;) {
    const KeyId id = std::exchange(next, key_links_[next].next);
    if (!is_held(id) && (!keeps_sample || id != head)) Forget(id);
  }
  list.Remove(run_links_, run);
  num_samples_ -= node.is_sample ? 1 : 0;
  node.is_sample = keeps_sample && node.size == 1;
  num_samples_ += node.is_sample ? 1 : 0;
  (node.is_sample ? samples_ : to_forget_).PushBack(run_links_, run);
  if (node.is_sample) {
    runs_.KeepSample(run);
  } else if (node.size < size) {
    runs_.EndWait(run, size - node.size, /*used=*/false);
  }
  return run;
}

KeyId RunTree::Add(uint64_t hash, bool is_indexed) {
  if (free_keys_.empty()) free_keys_.push_back(static_cast<KeyId>(keys_.size()));
  const KeyId id = free_keys_.back();
  free_keys_.pop_back();
  Key& key = GrowTo(keys_, id);
  key = {.hash = hash, .is_indexed = is_indexed};
  if (is_indexed) index_.Insert(hash, id);
  return id;
}

void RunTree::Forget(KeyId id) {
  Leave(id);
  if (keys_[id].is_indexed) index_.Remove(keys_[id].hash, id);
  free_keys_.push_back(id);
}

// As the run's shallowest key.
void RunTree::Join(KeyId id, uint32_t run, uint32_t depth) {
  Key& key = keys_[id];
  key.run = run;
  key.depth = depth;
  nodes_[run].keys.PushBack(key_links_, id);
  ++nodes_[run].size;
  for (size_t tier = 0; key.candidate_in >> tier != 0; ++tier) {
    if ((key.candidate_in >> tier & 1) != 0) Count(tier, id);
  }
}

void RunTree::Leave(KeyId id) {
  Key& key = keys_[id];
  if (key.run == kNoId) return;
  for (size_t tier = 0; key.candidate_in >> tier != 0; ++tier) {
    if ((key.candidate_in >> tier & 1) != 0) Uncount(tier, id);
  }
  nodes_[key.run].keys.Remove(key_links_, id);
  --nodes_[key.run].size;
  key.run = kNoId;
}

void RunTree::Count(size_t tier, KeyId id) {
  Node& node = nodes_[run_of(id)];
  KeyId& deepest = node.deepest_candidate[tier];
  if (node.candidates[tier]++ == 0) {
    deepest = id;
    queues_[tier].Insert(run_of(id));
    if (Key* parent = ParentKey(keys_, node)) ++parent->branches[tier];
  } else if (static_cast<int32_t>(depth(id) - depth(deepest)) > 0) {
    deepest = id;
  }
}

void RunTree::Uncount(size_t tier, KeyId id) {
  Node& node = nodes_[run_of(id)];
  KeyId& deepest = node.deepest_candidate[tier];
  if (--node.candidates[tier] == 0) {
    queues_[tier].Remove(run_of(id));
    Key* parent = ParentKey(keys_, node);
    if (parent == nullptr || parent->branches[tier] == 0) return;
    if (--parent->branches[tier] == 0 && parent->run != kNoId &&
        (parent->candidate_in >> tier & 1) != 0) {
      queues_[tier].Nominate(parent->run);
    }
  } else if (deepest == id) {
    do {
      deepest = key_links_[deepest].next;
    } while ((keys_[deepest].candidate_in >> tier & 1) == 0);
  }
}

}  // namespace kvkeep
