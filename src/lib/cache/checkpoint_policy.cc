// Eviction for a model with recurrent state. A hit needs a checkpoint, so only checkpoints are
// ranked: by how soon their kind is used, times the compute that one saves for its bytes. Any other
// block stays for as long as a checkpoint needs it, and is the first to go after that.
#include <algorithm>
#include <deque>
#include <unordered_map>
#include <vector>

#include "lib/base/check.h"
#include "lib/base/id_list.h"
#include "lib/cache/eviction_policy.h"
#include "lib/policy/run_queue.h"

namespace kvkeep {
namespace {

bool IsEnd(CheckpointKind kind) {
  return kind == CheckpointKind::kPromptEnd || kind == CheckpointKind::kReplyEnd;
}

class CheckpointPolicy final : public EvictionPolicy {
 public:
  CheckpointPolicy(const Layout& layout, std::shared_ptr<TierPolicy> policy, size_t max_ghosts)
      : state_bytes_(static_cast<double>(layout.StateBytes())),
        token_bytes_(static_cast<double>(layout.RowBytes()) / layout.block_tokens()),
        tier_policy_(std::move(policy)),
        max_ghosts_(max_ghosts) {}

  void set_time(Instant now) override { now_ = now; }
  ReuseModel* model() override { return &runs_.model(); }

  void Publish(BlockId id, const BlockKey& key) override {
    Block& block = GrowTo(blocks_, Index(id));
    block.hash = DigestHash()(key);
    block.held = tier_policy_->Hold(CacheTier::kPool, block.hash);
    block.record = nullptr;
  }

  void Describe(BlockId id, const CheckpointTraits& traits) override {
    Block& block = blocks_[Index(id)];
    const auto [entry, is_new] = records_.try_emplace(block.hash);
    Record& record = entry->second;
    EndWait(record, /*used=*/false);  // Of a ghost that was computed again, and not asked for.
    // A turn that adds no full block leaves its conversation's end where it was.
    const bool ends_again = IsEnd(traits.kind) && record.uses == 1;
    if (ends_again) record.uses = 0;
    if (is_new || ends_again || traits.kind > record.traits.kind) record.traits = traits;
    record.evicted_at = 0;
    block.record = &record;
  }

  std::optional<Lineage> NoteReturn(const BlockKey& key) override {
    const auto entry = records_.find(DigestHash()(key));
    if (entry == records_.end()) return std::nullopt;
    Record& record = entry->second;
    runs_.Advance(now_);
    EndWait(record, /*used=*/true);
    if (record.run != kNoId) {
      const RunTraits next = runs_.NextTurn(record.run);
      record.gap = next.gap;
      record.mean_gap = next.mean_gap;
    }
    // The first to come back is a conversation's next turn. Later ones only branch from it.
    if (++record.uses > 1 || record.traits.kind == CheckpointKind::kParted) return Lineage();
    if (record.run != kNoId) runs_.model().ObserveGap(record.gap);
    return Lineage{record.traits.lineage.turns + 1, record.gap, record.mean_gap};
  }

  void Add(std::span<const BlockId> chain, std::optional<BlockId> parent) override {
    // From the head, so that each block's parent is known. A checkpoint is nobody's.
    uint32_t before = parent && blocks_[Index(*parent)].record == nullptr ? Index(*parent) : kNoId;
    for (size_t i = chain.size(); i-- > 0;) {
      Block& block = blocks_[Index(chain[i])];
      block.parent = before;
      if (before != kNoId) ChangeChildren(before, 1);
      if (block.record == nullptr) before = Index(chain[i]);
    }
    for (const BlockId id : chain) {
      Record* record = blocks_[Index(id)].record;
      if (record == nullptr) {
        Move(Index(id), blocks_[Index(id)].children > 0 ? Queue::kNeeded : Queue::kUseless);
      } else if (record->traits.kind == CheckpointKind::kRolling) {
        Move(Index(id), Queue::kRolling);
      } else {
        OpenRun(*record, id);
        Move(Index(id), Queue::kRun);
      }
    }
  }

  void Remove(BlockId id, bool used) override {
    const Block& block = blocks_[Index(id)];
    Move(Index(id), Queue::kNone);
    if (block.record != nullptr && used) EndWait(*block.record, used);
    if (block.parent != kNoId) ChangeChildren(block.parent, -1);
  }

  // An evicted checkpoint stays as a ghost, so that what is learnt does not depend on what was
  // kept. An erased one does not.
  void Unpublish(BlockId id, RemovalCause cause) override {
    Block& block = blocks_[Index(id)];
    tier_policy_->Release(CacheTier::kPool, block.held);
    Record* record = std::exchange(block.record, nullptr);
    if (record == nullptr) return;
    if (!IsEviction(cause) || record->run == kNoId) return Forget(block.hash);
    record->evicted_at = ++evictions_;
    ghosts_.push_back(block.hash);
    if (ghosts_.size() <= max_ghosts_) return;
    const auto oldest = records_.find(ghosts_.front());
    if (oldest != records_.end() && oldest->second.evicted_at == evictions_ - max_ghosts_) {
      Forget(oldest->first);
    }
    ghosts_.pop_front();
  }

  BlockId Victim() override {
    uint32_t id = useless_.front();
    if (id == kNoId && !queue_.empty()) {
      id = Index(candidates_[queue_
                                 .Search(runs_, /*is_by_age=*/false,
                                         [this](uint32_t run) { return Rank(run); })
                                 .front()
                                 .run]
                     .id);
    }
    if (id == kNoId) id = rolling_.empty() ? needed_.front() : rolling_.front();
    KVKEEP_CHECK(id != kNoId);
    return BlockId{id};
  }

 private:
  enum class Queue : uint8_t { kNone, kUseless, kNeeded, kRun, kRolling };

  // Of a checkpoint in the pool, or of a ghost.
  struct Record {
    CheckpointTraits traits;
    uint32_t run = kNoId;  // That of its last release.
    int32_t uses = 0;
    float gap = 0;  // As in RunTraits, at the last of them.
    float mean_gap = 0;
    uint64_t evicted_at = 0;  // A ghost's number.
  };

  struct Block {
    uint64_t hash = 0;
    KeyId held = kNoId;
    Record* record = nullptr;  // Null unless it is a checkpoint's last block.
    // Only candidates count as children. The count outlasts the key, so a parent that is erased
    // leaves a link that is wrong but harmless.
    uint32_t parent = kNoId;
    int32_t children = 0;
    Queue queue = Queue::kNone;
  };

  struct Candidate {
    BlockId id{};
    float saving = 0;  // The compute that a use saves, for each byte, in any one unit.
  };

  static RunTraits TraitsOf(const Record& record) {
    const CheckpointTraits& traits = record.traits;
    // The conversation has moved on from there.
    if (IsEnd(traits.kind) && record.uses == 1) return {.kind = RunKind::kAbandoned};
    if (record.uses > 0) {
      return {.kind = RunKind::kShared,
              .turns = record.uses,
              .gap = record.gap,
              .mean_gap = record.mean_gap};
    }
    const int first = static_cast<int>(RunKind::kSparseCheckpoint);
    const int offset = static_cast<int>(traits.kind) - static_cast<int>(CheckpointKind::kSparse);
    return {.kind = static_cast<RunKind>(first + offset),
            .turns = traits.lineage.turns,
            .added_blocks = traits.added_tokens + 1,  // The model takes any unit.
            .gap = traits.lineage.gap,
            .mean_gap = traits.lineage.mean_gap};
  }

  void OpenRun(Record& record, BlockId id) {
    const RunTraits traits = TraitsOf(record);
    runs_.Advance(now_);
    if (record.run == kNoId) record.run = runs_.Open(traits);
    runs_.StartWait(record.run, traits, 1);
    // The attention blocks of the tokens that it saves are kept for its sake, so they count too.
    const double tokens = record.traits.saved_tokens;
    GrowTo(candidates_, record.run) = {
        id, static_cast<float>(tokens * state_bytes_ / (state_bytes_ + tokens * token_bytes_))};
  }

  float Rank(uint32_t run) { return runs_.Worth(run) * candidates_[run].saving; }

  void EndWait(const Record& record, bool used) {
    if (record.run != kNoId) runs_.EndWait(record.run, 1, used);
  }

  void Forget(uint64_t hash) {
    if (const uint32_t run = records_.at(hash).run; run != kNoId) runs_.Close(run);
    records_.erase(hash);
  }

  void ChangeChildren(uint32_t id, int32_t change) {
    Block& block = blocks_[id];
    block.children += change;
    if (block.queue == Queue::kUseless || block.queue == Queue::kNeeded) {
      Move(id, block.children > 0 ? Queue::kNeeded : Queue::kUseless);
    }
  }

  IdList& ListOf(Queue queue) {
    if (queue == Queue::kRolling) return rolling_;
    return queue == Queue::kUseless ? useless_ : needed_;
  }

  void Move(uint32_t id, Queue to) {
    Block& block = blocks_[id];
    const Queue from = std::exchange(block.queue, to);
    if (from == Queue::kRun) {
      queue_.Remove(block.record->run);
    } else if (from != Queue::kNone) {
      ListOf(from).Remove(links_, id);
    }
    if (to == Queue::kRun) {
      queue_.Insert(block.record->run);
    } else if (to != Queue::kNone) {
      ListOf(to).PushBack(links_, id);
    }
  }

  const double state_bytes_;
  const double token_bytes_;
  const std::shared_ptr<TierPolicy> tier_policy_;
  const size_t max_ghosts_;
  Instant now_;
  Runs runs_;  // Of one checkpoint each.
  RunQueue queue_;
  std::vector<Candidate> candidates_;  // [run]
  std::vector<Block> blocks_;
  std::unordered_map<uint64_t, Record> records_;  // By the hash of the key.
  std::deque<uint64_t> ghosts_;  // The latest evictions. Some have been computed again since.
  uint64_t evictions_ = 0;
  std::vector<IdList::Link> links_;  // A candidate is in one list: one of these, or the queue.
  IdList useless_;
  IdList needed_;
  IdList rolling_;  // Of replies that are about to end, and so the last to go.
};

}  // namespace

std::unique_ptr<EvictionPolicy> MakeCheckpointPolicy(const Layout& layout,
                                                     std::shared_ptr<TierPolicy> policy,
                                                     size_t evicted_keys) {
  // A record is as large as several of another policy's keys, and stands for many blocks.
  constexpr size_t kKeysPerGhost = 8;
  return std::make_unique<CheckpointPolicy>(layout, std::move(policy),
                                            evicted_keys / kKeysPerGhost);
}

}  // namespace kvkeep
