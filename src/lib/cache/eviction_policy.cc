#include "lib/cache/eviction_policy.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "lib/base/check.h"
#include "lib/cache/id_list.h"
#include "lib/cache/runs.h"

namespace kvkeep {
namespace {

class LruPolicy final : public EvictionPolicy {
 public:
  void Add(std::span<const BlockId> chain, std::optional<BlockId> /*parent*/) override {
    for (const BlockId id : chain) order_.PushBack(links_, Index(id));
  }

  void Remove(BlockId id, bool /*used*/) override { order_.Remove(links_, Index(id)); }

  BlockId Victim() override {
    KVKEEP_CHECK(!order_.empty());
    return BlockId{order_.front()};
  }

 private:
  IdList order_;
  std::vector<IdList::Link> links_;
};

constexpr size_t kGhostsPerBlock = 2;

// A sliding window releases very many blocks one by one. They must not drown out whole requests.
constexpr float kSingleBlockWeight = 1.0F / 32;

// Cuts each released chain into runs, and evicts from the run that is worth least. It keeps evicted
// keys as ghosts, so that what it learns does not depend on what it kept.
class LearnedPolicy final : public EvictionPolicy {
 public:
  explicit LearnedPolicy(size_t min_ghosts) : min_ghosts_(min_ghosts) {}

  void Publish(BlockId id, const BlockKey& key) override {
    const uint64_t hash = DigestHash()(key);
    uint32_t entry =
        ghost_index_.Find(hash, [&](uint32_t each) { return entries_[each].hash == hash; });
    if (entry != kNoId) {
      EndGhost(entry, /*used=*/true);
    } else {
      entry = free_.empty() ? static_cast<uint32_t>(entries_.size()) : free_.front();
      if (!free_.empty()) free_.Remove(links_, entry);
      GrowTo(entries_, entry).hash = hash;
    }
    entries_[entry].block = id;
    GrowTo(entry_of_, Index(id)) = entry;
  }

  void Expect(BlockId id) override { EntryOf(id).expected = true; }

  void Add(std::span<const BlockId> chain, std::optional<BlockId> parent) override {
    int64_t new_blocks = 0;
    bool before_sample = false;  // There, a block with no past has only been forgotten.
    for (size_t i = 0; i < chain.size(); ++i) {
      Entry& entry = EntryOf(chain[i]);
      const std::optional<BlockId> before = i + 1 < chain.size() ? chain[i + 1] : parent;
      entry.parent = before ? entry_of_[Index(*before)] : kNoId;
      if (before) ++entries_[entry.parent].children;
      before_sample = before_sample || entry.sample;
      if (entry.run == kNoId && !before_sample) ++new_blocks;
    }
    const int64_t released_at = runs_.now();
    runs_.Advance(new_blocks, chain.size() == 1 ? kSingleBlockWeight : 1);
    if (chain.size() == 1) {
      const Entry& entry = EntryOf(chain[0]);
      return OpenRun(chain, entry.expected ? RunKind::kExpected : RunKind::kSingleBlock,
                     entry.run == kNoId ? RunTraits() : NextTurn(runs_[entry.run], released_at), 1);
    }
    for (chain = AddBody(chain, new_blocks, released_at); !chain.empty();) {
      const Runs::Run& past = *PastOf(chain.front());
      const size_t count = CountSamePast(chain);
      OpenRun(chain.first(count), RunKind::kShared, NextTurn(past, released_at), 0);
      chain = chain.subspan(count);
    }
  }

  void Remove(BlockId id, bool used) override {
    const uint32_t index = entry_of_[Index(id)];
    const Entry& entry = entries_[index];
    MoveCandidate(index, Queue::kNone);
    runs_.EndWait(entry.run, used);
    if (entry.parent == kNoId) return;
    Entry& parent = entries_[entry.parent];
    if (--parent.children == 0 && parent.queue == Queue::kSpared) {
      MoveCandidate(entry.parent, Queue::kDue);
    }
  }

  void Unpublish(BlockId id, RemovalCause cause) override {
    const uint32_t entry = entry_of_[Index(id)];
    // Only an evicted block leaves a ghost. An erased one must leave no trace.
    if (!IsEviction(cause) || entries_[entry].run == kNoId) return Forget(entry);
    runs_.StartWait(entries_[entry].run);
    ghost_index_.Insert(entries_[entry].hash, entry);
    entries_[entry].sample = false;
    ghosts_.PushBack(links_, entry);
    LimitGhosts();
  }

  // A block is spared while a candidate needs it, and is due when the last such one has gone.
  BlockId Victim() override {
    while (true) {
      const uint32_t entry = due_.empty() ? runs_.LeastWorth() : due_.front();
      if (entry == kNoId) break;
      if (entries_[entry].children == 0) return entries_[entry].block;
      MoveCandidate(entry, Queue::kSpared);
    }
    KVKEEP_CHECK(!spared_.empty());
    return entries_[spared_.front()].block;
  }

 private:
  enum class Queue : uint8_t { kNone, kRun, kSpared, kDue };  // That a candidate is in.

  // A key that is in the pool, or a ghost of one.
  struct Entry {
    uint64_t hash = 0;
    BlockId block{};
    uint32_t run = kNoId;  // That of its last release.
    // Only candidates count as children. The count outlasts the key, so a parent that is erased
    // leaves a link that is wrong but harmless.
    uint32_t parent = kNoId;
    int32_t children = 0;
    Queue queue = Queue::kNone;
    bool expected = false;
    bool sample = false;  // In `samples_`, or back from there and not yet released.
  };

  static RunTraits NextTurn(const Runs::Run& past, int64_t released_at) {
    return {.turns = past.traits.turns + 1, .gap = released_at - past.born};
  }

  Entry& EntryOf(BlockId id) { return entries_[entry_of_[Index(id)]]; }

  // Null for a block whose past tells nothing about its chain.
  const Runs::Run* PastOf(BlockId id) {
    const uint32_t run = EntryOf(id).run;
    return run == kNoId || runs_[run].traits.kind >= RunKind::kSingleBlock ? nullptr : &runs_[run];
  }

  // The leading blocks that one request released last, all as shared or none. The first has a past.
  size_t CountSamePast(std::span<const BlockId> chain) {
    const Runs::Run& first = *PastOf(chain.front());
    const auto differs = [&](BlockId id) {
      const Runs::Run* past = PastOf(id);
      return past != nullptr &&
             (past->born != first.born ||
              (past->traits.kind == RunKind::kShared) != (first.traits.kind == RunKind::kShared));
    };
    return std::ranges::find_if(chain, differs) - chain.begin();
  }

  // A request that takes up most of an earlier body is its next turn. One that takes up less has
  // only branched from it. Returns the rest of the chain.
  std::span<const BlockId> AddBody(std::span<const BlockId> chain, int64_t new_blocks,
                                   int64_t released_at) {
    size_t end = 0;
    while (end < chain.size() && PastOf(chain[end]) == nullptr) ++end;
    const size_t tail = end > 0 ? 1 : 0;
    RunTraits traits;
    if (end < chain.size()) {
      const Runs::Run& past = *PastOf(chain[end]);
      const size_t count = CountSamePast(chain.subspan(end));
      if (past.traits.kind != RunKind::kShared &&
          2 * static_cast<int64_t>(count) >= past.body_blocks) {
        traits = NextTurn(past, released_at);
        runs_.Abandon(EntryOf(chain[end]).run);
        end += count;
      }
    }
    const std::span<const BlockId> body = chain.first(end).subspan(tail);
    OpenRun(chain.first(tail), RunKind::kTail, traits, std::ssize(body));
    traits.new_blocks = new_blocks;
    OpenRun(body, RunKind::kBody, traits, std::ssize(body));
    return chain.subspan(end);
  }

  void OpenRun(std::span<const BlockId> blocks, RunKind kind, RunTraits traits,
               int64_t body_blocks) {
    if (blocks.empty()) return;
    traits.kind = kind;
    const uint32_t run = runs_.Open(traits, static_cast<int32_t>(blocks.size()), body_blocks);
    for (const BlockId id : blocks) {
      SetRun(EntryOf(id), run);
      MoveCandidate(entry_of_[Index(id)], Queue::kRun);
    }
  }

  void SetRun(Entry& entry, uint32_t run) {
    if (entry.run != kNoId) runs_.RemoveMember(entry.run);
    entry.run = run;
    entry.expected = false;
    entry.sample = false;
  }

  void MoveCandidate(uint32_t index, Queue to) {
    Entry& entry = entries_[index];
    if (entry.queue == Queue::kRun) runs_.RemoveCandidate(entry.run, links_, index);
    if (entry.queue == Queue::kSpared) spared_.Remove(links_, index);
    if (entry.queue == Queue::kDue) due_.Remove(links_, index);
    entry.queue = to;
    if (to == Queue::kRun) runs_.AddCandidate(entry.run, links_, index);
    if (to == Queue::kSpared) spared_.PushBack(links_, index);
    if (to == Queue::kDue) due_.PushBack(links_, index);
  }

  // The oldest ghost is forgotten, or kept on as a sample of its run.
  void LimitGhosts() {
    const size_t limit = std::max(min_ghosts_, kGhostsPerBlock * entry_of_.size());
    if (ghost_index_.size() - num_samples_ <= limit) return;
    uint32_t oldest = ghosts_.front();
    if (runs_.Thin(entries_[oldest].run)) {
      ghosts_.Remove(links_, oldest);
      samples_.PushBack(links_, oldest);
      entries_[oldest].sample = true;
      if (++num_samples_ <= limit / 2) return;
      oldest = samples_.front();
    }
    EndGhost(oldest, /*used=*/false);
    Forget(oldest);
  }

  void EndGhost(uint32_t entry, bool used) {
    ghost_index_.Remove(entry);
    (entries_[entry].sample ? samples_ : ghosts_).Remove(links_, entry);
    if (entries_[entry].sample) --num_samples_;
    runs_.EndWait(entries_[entry].run, used);
  }

  void Forget(uint32_t entry) {
    SetRun(entries_[entry], kNoId);
    free_.PushBack(links_, entry);
  }

  // How many evicted keys are all remembered. Half as many again are samples of older ones, without
  // which a loop over more blocks than this would never be seen to come round.
  const size_t min_ghosts_;
  Runs runs_;
  std::vector<Entry> entries_;
  std::vector<uint32_t> entry_of_;  // [block]
  IdIndex ghost_index_;
  std::vector<IdList::Link> links_;  // An entry is in at most one list: one of these, or its run's.
  IdList spared_;
  IdList due_;
  IdList ghosts_;   // In order of eviction.
  IdList samples_;  // Likewise, and all older.
  size_t num_samples_ = 0;
  IdList free_;
};

}  // namespace

std::unique_ptr<EvictionPolicy> MakeLruPolicy() { return std::make_unique<LruPolicy>(); }

std::unique_ptr<EvictionPolicy> MakeLearnedPolicy(size_t evicted_keys) {
  return std::make_unique<LearnedPolicy>(evicted_keys);
}

}  // namespace kvkeep
