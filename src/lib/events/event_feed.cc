#include "lib/events/event_feed.h"

#include <algorithm>
#include <utility>

#include "lib/cache/block_keys.h"

namespace kvkeep {

EventFeed::EventFeed(KvEventSink& sink, const Sources& sources, const Digest& model_key)
    : sink_(sink),
      keyring_(sources.keyring),
      pools_{{KvMedium::kPool, &sources.cache.pool()}},
      tree_(sources.cache.layout(), [this](const PrefixNode& node) {
        if (disk_) disk_->Detach(node);
      }) {
  if (sources.ram != nullptr) pools_.emplace_back(KvMedium::kRam, sources.ram);
  for (const auto& [medium, pool] : pools_) {
    pool->set_key_watcher(
        [this, in = medium](const BlockKey& key, bool present) { tree_.Set(key, in, present); });
  }
  ReadTenants();
  if (sources.disk == nullptr) return;
  std::vector<std::shared_ptr<const Owner>> owners;
  for (const Digest& name : tenant_names_) {
    if (keyring_.Knows(name)) owners.push_back(keyring_.Current(name));
  }
  for (const auto& owner : owners) owners_[owner->cache_owner().id] = {owner};
  disk_.emplace(tree_, *sources.disk, model_key).Load(owners);
}

EventFeed::~EventFeed() {
  for (const auto& [medium, pool] : pools_) pool->set_key_watcher(nullptr);
  if (disk_) disk_->SaveAtExit();
}

void EventFeed::Begin(uint64_t id, const std::shared_ptr<const Owner>& owner,
                      std::string_view cache_salt) {
  ReadTenants();
  if (!tenant_names_.contains(owner->tenant_name())) return;
  if (!cache_salt.empty() && !cache_salt.starts_with(kKvEventsSaltPrefix)) return;
  owners_.try_emplace(owner->cache_owner().id, OptedOwner{owner});
  followed_[id] = {owner};
}

void EventFeed::Fork(uint64_t parent_id, uint64_t id) {
  const auto parent = followed_.find(parent_id);
  if (parent == followed_.end()) return;
  for (PrefixNode* node : parent->second.pinned) PrefixTree::Pin(*node);
  followed_.emplace(id, parent->second);
}

void EventFeed::Follow(uint64_t id, std::span<const Sequence> branches) {
  const auto entry = followed_.find(id);
  if (entry == followed_.end()) return;
  Followed& followed = entry->second;
  const OptedOwner& opted = owners_.at(followed.owner->cache_owner().id);
  const int64_t before = std::ssize(followed.pinned);
  for (const Sequence& branch : branches) {
    if (PrefixNode* last = AddNodes(branch, opted))
      PrefixTree::Pin(*followed.pinned.emplace_back(last));
  }
  for (PrefixNode* node : std::span(followed.pinned).first(before)) tree_.Unpin(*node);
  followed.pinned.erase(followed.pinned.begin(), followed.pinned.begin() + before);
}

void EventFeed::End(uint64_t id) {
  const auto entry = followed_.extract(id);
  if (!entry) return;
  for (PrefixNode* node : entry.mapped().pinned) tree_.Unpin(*node);
}

// Returns the last. Blocks after a bound's first drop are left out: they hit only under that bound,
// of which a router knows nothing.
PrefixNode* EventFeed::AddNodes(const Sequence& sequence, const OptedOwner& opted) {
  const size_t block_tokens = sequence.block_tokens();
  const size_t shared_blocks = sequence.drop_schedule().PositionOf(0) / block_tokens;
  const auto keys =
      sequence.chain_keys().first(std::min(sequence.chain_keys().size(), shared_blocks));
  if (keys.empty()) return nullptr;
  size_t known = keys.size();
  while (known > 0 && tree_.Find(keys[known - 1]) == nullptr) --known;
  PrefixNode* node =
      known > 0 ? tree_.Find(keys[known - 1])
                : tree_.FindOrAddRoot(sequence.scope()->root_key, opted.owner, opted.hidden);
  for (; node != nullptr && known < keys.size(); ++known) {
    node = tree_.Add(*node, keys[known],
                     sequence.tokens().subspan(known * block_tokens, block_tokens));
    if (node != nullptr) Locate(*node);
  }
  return node;
}

void EventFeed::Locate(PrefixNode& node) {
  for (int32_t group = 0; group < tree_.layout().num_groups(); ++group) {
    for (const auto& [medium, pool] : pools_) {
      if (pool->Find(GroupKey(node.key, group))) tree_.Set(node, group, medium, /*present=*/true);
    }
  }
  if (disk_) disk_->Attach(node);
}

void EventFeed::Forget(const Owner& owner) {
  const auto entry = owners_.extract(owner.cache_owner().id);
  if (!entry) return;
  std::erase_if(followed_, [&](const auto& each) { return each.second.owner.get() == &owner; });
  tree_.Remove(owner, batch_.events);
  batch_.erases = true;
}

void EventFeed::Flush(Instant now) {
  ReadTenants();
  for (auto& [id, opted] : owners_) {
    const bool hidden = keyring_.UnconfirmedPeriod(opted.owner->tenant_name(), now).has_value();
    if (std::exchange(opted.hidden, hidden) != hidden) tree_.SetHidden(*opted.owner, hidden);
  }
  if (disk_) disk_->Poll();
  tree_.Announce(batch_.events);
  tree_.Prune(disk_ ? disk_->ticket() : 0, disk_ ? disk_->done() : 0);
  if (disk_ && now >= next_save_) {
    next_save_ = now + kUpkeepInterval;
    disk_->Save();
  }
  if (!batch_.events.empty() || batch_.erases || batch_.resets) {
    sink_.Publish(std::exchange(batch_, {}));
  }
}

void EventFeed::ReadTenants() {
  std::shared_ptr<const std::set<std::string>> tenants = sink_.tenants();
  if (tenants == tenants_) return;
  tenants_ = std::move(tenants);
  tenant_names_.clear();
  for (const std::string& tenant : *tenants_) tenant_names_.insert(keyring_.NameOf(tenant));
  for (auto next = owners_.begin(); next != owners_.end();) {
    const std::shared_ptr<const Owner> owner = (next++)->second.owner;
    if (!tenant_names_.contains(owner->tenant_name())) Forget(*owner);
  }
}

}  // namespace kvkeep
