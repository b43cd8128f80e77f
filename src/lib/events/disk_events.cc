#include "lib/events/disk_events.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <ranges>
#include <unordered_set>

#include "lib/cache/block_keys.h"

namespace kvkeep {
namespace {

// A record expires with the oldest of its blocks, so it takes only those of about one age.
constexpr std::chrono::seconds kMaxAgeSpread{5};
constexpr int kSavesAtExit = 3;

}  // namespace

DiskEvents::DiskEvents(PrefixTree& tree, StoreTier& tier, const Digest& model_key)
    : tree_(tree), tier_(tier), model_key_(model_key) {
  tier_.link.store().Watch([this](const BlockName& name, WallTime used_at, bool stored) {
    const std::scoped_lock lock(mutex_);
    changes_.push_back({name, used_at, stored});
  });
}

void DiskEvents::Load(std::span<const std::shared_ptr<const Owner>> owners) {
  std::map<uint64_t, std::shared_ptr<const Owner>> by_mark;
  for (const auto& owner : owners) by_mark[TokenRecord::MarkOf(*owner, model_key_)] = owner;
  std::vector<BlockName> names;
  for (const Change& change : TakeChanges()) {
    Apply(change);
    if (by_mark.contains(TokenRecord::MarkIn(change.name))) names.push_back(change.name);
  }
  if (names.empty()) return;

  std::vector<LoadedRun> runs;
  const auto open = [&](size_t, const StoredBlock& block) {
    const std::shared_ptr<const Owner>& owner = by_mark.at(TokenRecord::MarkIn(block.name));
    for (TokenRun& run : TokenRecord::Open(*owner, block, tree_.layout().block_tokens())) {
      runs.push_back({std::move(run), owner, IdOf(block.name), block.used_at});
    }
  };
  const Status read = tier_.link.store().Read(names, Deadline::max(), open);
  if (!read) tier_.link.ReportError(read.error().message);
  std::ranges::sort(runs, {}, [](const LoadedRun& loaded) { return loaded.run.parent_depth; });
  for (const LoadedRun& loaded : runs) AddRun(loaded);
}

// A run whose start is lost is passed over. Its blocks are announced when a prompt next has them.
void DiskEvents::AddRun(const LoadedRun& loaded) {
  const TokenRun& run = loaded.run;
  PrefixNode* parent = run.parent_depth == 0
                           ? tree_.FindOrAddRoot(run.parent_key, loaded.owner, /*hidden=*/false)
                           : tree_.Find(run.parent_key);
  const size_t block_tokens = tree_.layout().block_tokens();
  for (size_t first = 0; parent != nullptr && first < run.tokens.size(); first += block_tokens) {
    const auto tokens = std::span(run.tokens).subspan(first, block_tokens);
    const Digest key = ChainKey(parent->key, tokens);
    PrefixNode* node = tree_.Find(key);
    if (node == nullptr) {
      node = tree_.Add(*parent, key, tokens);
      if (node == nullptr) return;
      node->record = loaded.record;
      node->written_at = loaded.used_at;
      records_[loaded.record].push_back(node->hash());
      Attach(*node);
    }
    parent = node;
  }
}

uint64_t DiskEvents::IdOf(const PrefixNode& node, int32_t group) {
  return IdOf(node.owner->NameOf(GroupKey(node.key, group)));
}

void DiskEvents::Attach(PrefixNode& node) {
  for (int32_t group = 0; group < tree_.layout().num_groups(); ++group) {
    const uint64_t id = IdOf(node, group);
    blocks_[id] = {&node, group};
    const auto stored = stored_.find(id);
    if (stored == stored_.end()) continue;
    tree_.Set(node, group, KvMedium::kDisk, /*present=*/true);
    node.written_at = std::max(node.written_at, stored->second);
    if (node.record == 0) unsaved_.push_back(node.hash());
  }
}

void DiskEvents::Detach(const PrefixNode& node) {
  for (int32_t group = 0; group < tree_.layout().num_groups(); ++group) {
    blocks_.erase(IdOf(node, group));
  }
}

void DiskEvents::Poll() {
  done_ = tier_.link.staging().popped();  // First: the changes of those writes are all here by now.
  for (const Change& change : TakeChanges()) Apply(change);
}

std::vector<DiskEvents::Change> DiskEvents::TakeChanges() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(changes_, {});
}

void DiskEvents::Apply(const Change& change) {
  const uint64_t id = IdOf(change.name);
  if (change.stored) {
    stored_[id] = change.used_at;
  } else {
    stored_.erase(id);
    if (records_.contains(id)) lost_records_.push_back(id);
  }
  const auto block = blocks_.find(id);
  if (block == blocks_.end()) return;
  const auto [node, group] = block->second;
  tree_.Set(*node, group, KvMedium::kDisk, change.stored);
  if (!change.stored) return;
  node->written_at = std::max(node->written_at, change.used_at);
  unsaved_.push_back(node->hash());
}

void DiskEvents::Save() {
  CollectLostRecords();
  if (tier_.writer.failing()) return;
  std::vector<PrefixNode*> ends;
  for (const uint64_t hash : std::exchange(unsaved_, {})) {
    if (PrefixNode* node = tree_.Find(hash)) ends.push_back(node);
  }
  // The latest first. An ancestor's tokens were in use then too, and are needed as long.
  std::ranges::sort(ends, std::greater(), [](const PrefixNode* node) {
    return std::pair(node->written_at, node->depth);
  });
  std::unordered_set<const PrefixNode*> seen;
  std::map<uint32_t, Draft> drafts;  // By owner.
  for (PrefixNode* end : ends) {
    std::vector<PrefixNode*> path;
    for (PrefixNode* node = end; node->depth > 0 && seen.insert(node).second; node = node->parent) {
      if (node->record == 0) path.push_back(node);
    }
    for (PrefixNode* node : std::views::reverse(path)) {
      AddToDraft(drafts[end->owner->cache_owner().id], *node, end->written_at);
    }
  }
  for (auto& [owner, draft] : drafts) Submit(draft);
}

void DiskEvents::SaveAtExit() {
  // On a full disk, one record may evict another.
  for (int round = 0; round < kSavesAtExit; ++round) {
    Poll();
    Save();
    tier_.writer.Drain();
  }
}

void DiskEvents::CollectLostRecords() {
  for (const uint64_t record : std::exchange(lost_records_, {})) {
    if (!stored_.contains(record)) Release(record, /*write_again=*/true);
  }
  // One that was refused with no fault has expired, or can never fit.
  for (; !writes_.empty() && writes_.front().ticket <= done_; writes_.pop_front()) {
    const Write& write = writes_.front();
    if (stored_.contains(write.record)) continue;
    Release(write.record, /*write_again=*/tier_.writer.lost_blocks() > write.lost_blocks);
  }
}

void DiskEvents::Release(uint64_t record, bool write_again) {
  const auto entry = records_.extract(record);
  if (!entry) return;
  // Children first, so that a node is kept only for its own blocks or for another record's.
  for (const uint64_t hash : std::views::reverse(entry.mapped())) {
    PrefixNode* node = tree_.Find(hash);
    if (node == nullptr || node->record != record) continue;
    node->record = 0;
    const auto has_record = [](const PrefixNode* child) { return child->record != 0; };
    if (write_again &&
        (node->IsIn(KvMedium::kDisk) || std::ranges::any_of(node->children, has_record))) {
      unsaved_.push_back(hash);
    }
  }
}

void DiskEvents::AddToDraft(Draft& draft, PrefixNode& node, WallTime used_at) {
  const auto add = [&] {
    return draft.record.Add(node.parent->key, node.parent->depth, node.key, node.tokens);
  };
  const bool is_too_old = tier_.link.context().has_ttl && !draft.nodes.empty() &&
                          used_at < draft.nodes.front()->written_at - kMaxAgeSpread;
  if (is_too_old || !add()) {
    Submit(draft);
    add();
  }
  node.written_at = draft.used_at = used_at;
  draft.nodes.push_back(&node);
}

void DiskEvents::Submit(Draft& draft) {
  const auto [record, nodes, used_at] = std::exchange(draft, {});
  const std::shared_ptr<const Owner>& owner = nodes.front()->owner;
  std::shared_ptr<const StoredBlock> block = record.Seal(*owner, model_key_, used_at);
  const uint64_t id = IdOf(block->name);
  for (PrefixNode* node : nodes) {
    node->record = id;
    records_[id].push_back(node->hash());
  }
  const int64_t lost_blocks = tier_.writer.lost_blocks();
  tier_.writer.WriteSealed(owner, std::move(block), owner->cache_owner().quota_bytes);
  writes_.push_back({ticket(), id, lost_blocks});
}

}  // namespace kvkeep
