#include "lib/store/disk/catalog.h"

#include <algorithm>

#include "lib/base/check.h"

namespace kvkeep::disk {

std::vector<bool> Catalog::Touch(std::span<const BlockName> names) {
  std::vector<bool> present(names.size());
  const std::scoped_lock lock(mutex_);
  // Backwards, so that a prompt's start outlasts its end, which is of no use without it.
  for (size_t i = names.size(); i-- > 0;) {
    Entry* entry = FindVisible(names[i]);
    if (entry == nullptr) continue;
    present[i] = true;
    entry->record.recency = ++recency_;
    all_.splice(all_.begin(), all_, entry->in_all);
    entry->owned->splice(entry->owned->begin(), *entry->owned, entry->in_owner);
    if (!std::exchange(entry->touched, true)) touched_.insert(entry);
  }
  return present;
}

std::vector<bool> Catalog::Peek(std::span<const BlockName> names) {
  std::vector<bool> present(names.size());
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < names.size(); ++i) present[i] = FindVisible(names[i]) != nullptr;
  return present;
}

Catalog::Block Catalog::Pin(const BlockName& name) {
  const std::scoped_lock lock(mutex_);
  Entry* entry = FindVisible(name);
  if (entry != nullptr) ++entry->readers;
  return entry;
}

void Catalog::Unpin(std::span<const Block> blocks) {
  const std::scoped_lock lock(mutex_);
  for (const Block block : blocks) --static_cast<const Entry*>(block)->readers;
  unpinned_.notify_all();
}

void Catalog::Add(IndexedBlock block) {
  const Digest id = block.record.name.id;
  const std::scoped_lock lock(mutex_);
  const auto [position, is_new] = entries_.try_emplace(id, Entry{std::move(block)});
  KVKEEP_CHECK(is_new);
  Entry& entry = position->second;
  BlockRecord& record = entry.record;
  record.recency = recency_ = std::max(record.recency, recency_ + 1);
  Owner& owner = owners_[record.name.owner];
  entry.in_all = all_.insert(all_.begin(), &entry);
  entry.in_owner = owner.blocks.insert(owner.blocks.begin(), &entry);
  entry.owned = &owner.blocks;
  owner.pages += record.pages();
  pages_ += record.pages();
  if (ttl_.count() > 0) by_age_.emplace(record.used_at, &entry);
  for (const Extent& extent : record.extents) by_address_.emplace(extent.address, &entry);
  ++blocks_by_numerics_id_[record.numerics_id];
  if (policy_) {
    Enrol(entry, DigestHash()(id));
    policy_->NoteWrite();
  }
  if (watcher_) watcher_(record.name, record.used_at, /*stored=*/true);
}

IndexedBlock Catalog::Take(Block block) {
  const BlockRecord& record = block->record;
  std::unique_lock lock(mutex_);
  const auto node = entries_.extract(record.name.id);  // The entry keeps its address.
  Entry& entry = node.mapped();
  Owner& owner = owners_.at(record.name.owner);
  all_.erase(entry.in_all);
  owner.blocks.erase(entry.in_owner);
  owner.pages -= record.pages();
  if (owner.blocks.empty()) owners_.erase(record.name.owner);
  pages_ -= record.pages();
  by_age_.erase({record.used_at, block});
  for (const Extent& extent : record.extents) by_address_.erase(extent.address);
  if (--blocks_by_numerics_id_.at(record.numerics_id) == 0) {
    blocks_by_numerics_id_.erase(record.numerics_id);
  }
  touched_.erase(block);
  if (policy_) Withdraw(entry);
  if (watcher_) watcher_(record.name, record.used_at, /*stored=*/false);
  // No new reader can find it. Its pages must not be reused under those that are still reading.
  unpinned_.wait(lock, [&] { return entry.readers == 0; });
  return {entry.slot, std::move(entry.record)};
}

void Catalog::Move(Block block, int64_t slot) {
  const std::scoped_lock lock(mutex_);
  entries_.at(block->record.name.id).slot = slot;
}

IndexedBlock Catalog::Copy(Block block) const {
  const std::scoped_lock lock(mutex_);
  return *block;
}

std::vector<Catalog::Block> Catalog::TakeTouched() {
  const std::scoped_lock lock(mutex_);
  std::vector<Block> touched(touched_.begin(), touched_.end());
  touched_.clear();
  for (const Block block : touched) static_cast<const Entry*>(block)->touched = false;
  return touched;
}

void Catalog::Watch(const BlockWatcher& watcher) {
  const std::scoped_lock lock(mutex_);
  watcher_ = watcher;
  if (!watcher) return;
  for (const auto& [id, entry] : entries_) watcher(entry.record.name, entry.record.used_at, true);
}

void Catalog::EvictBy(const std::shared_ptr<TierPolicy>& policy) {
  const std::scoped_lock lock(mutex_);
  policy_ = policy;
  for (auto& [id, entry] : entries_) Enrol(entry, DigestHash()(id));
}

void Catalog::SetKeys(std::span<const BlockName> names, std::span<const Digest> keys) {
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; policy_ && i < names.size(); ++i) {
    Entry* entry = FindVisible(names[i]);
    if (entry == nullptr || entry->key == DigestHash()(keys[i])) continue;
    Withdraw(*entry);
    Enrol(*entry, DigestHash()(keys[i]));
  }
}

Catalog::Block Catalog::Find(const Digest& id) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(id);
  return entry == entries_.end() ? nullptr : &entry->second;
}

Catalog::Block Catalog::Victim() {
  const std::scoped_lock lock(mutex_);
  if (all_.empty()) return nullptr;
  const auto* least_recent = static_cast<const Entry*>(all_.back());
  return policy_ ? by_key_id_[policy_->DiskVictim(least_recent->key_id)] : least_recent;
}

Catalog::Block Catalog::LeastRecent() const {
  const std::scoped_lock lock(mutex_);
  return all_.empty() ? nullptr : all_.back();
}

Catalog::Block Catalog::LeastRecentOf(const OwnerTag& owner) const {
  const std::scoped_lock lock(mutex_);
  const auto owned = owners_.find(owner);
  return owned == owners_.end() ? nullptr : owned->second.blocks.back();
}

Catalog::Block Catalog::AnyExpired() const {
  const std::scoped_lock lock(mutex_);
  const auto oldest = by_age_.begin();
  return oldest != by_age_.end() && IsExpired(oldest->first) ? oldest->second : nullptr;
}

Catalog::Block Catalog::LastInFile(int file) const {
  const std::scoped_lock lock(mutex_);
  const auto after = by_address_.lower_bound(Extent::Address(file + 1, 0));
  if (after == by_address_.begin()) return nullptr;
  const auto& [address, block] = *std::prev(after);
  return address >= Extent::Address(file, 0) ? block : nullptr;
}

Catalog::Block Catalog::LeastRecentBeside(std::span<const Extent> holes) const {
  const std::scoped_lock lock(mutex_);
  Block least = nullptr;
  const auto consider = [&](Block block) {
    if (least == nullptr || block->record.recency < least->record.recency) least = block;
  };
  for (const Extent hole : holes) {
    const auto after = by_address_.lower_bound(hole.address);
    if (after != by_address_.end() && after->first == hole.end()) consider(after->second);
    if (after == by_address_.begin()) continue;
    const Block before = std::prev(after)->second;
    if (std::ranges::count(before->record.extents, hole.address, &Extent::end) > 0)
      consider(before);
  }
  return least;
}

std::vector<Catalog::Block> Catalog::MostRecentFirst() const {
  const std::scoped_lock lock(mutex_);
  return {all_.begin(), all_.end()};
}

std::set<OwnerTag> Catalog::Owners() const {
  const std::scoped_lock lock(mutex_);
  std::set<OwnerTag> tags;
  for (const auto& [tag, owned] : owners_) tags.insert(tag);
  return tags;
}

std::vector<std::string> Catalog::NumericsIds() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> ids;
  ids.reserve(blocks_by_numerics_id_.size());
  for (const auto& [id, count] : blocks_by_numerics_id_) ids.push_back(id);
  return ids;
}

bool Catalog::IsExpired(WallTime used_at) const {
  return ttl_.count() > 0 && used_at < WallNow() - ttl_;
}

int64_t Catalog::PagesOf(const OwnerTag& owner) const {
  const std::scoped_lock lock(mutex_);
  const auto owned = owners_.find(owner);
  return owned == owners_.end() ? 0 : owned->second.pages;
}

int64_t Catalog::pages() const {
  const std::scoped_lock lock(mutex_);
  return pages_;
}

int64_t Catalog::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

Catalog::Entry* Catalog::FindVisible(const BlockName& name) {
  const auto entry = entries_.find(name.id);
  if (entry == entries_.end()) return nullptr;
  const BlockRecord& record = entry->second.record;
  return record.name.owner == name.owner && !IsExpired(record.used_at) ? &entry->second : nullptr;
}

void Catalog::Enrol(Entry& entry, uint64_t key) {
  entry.key = key;
  entry.key_id = policy_->Hold(CacheTier::kDisk, key);
  GrowTo(by_key_id_, entry.key_id) = &entry;
  policy_->AddCandidates(CacheTier::kDisk, {&entry.key_id, 1});
}

void Catalog::Withdraw(const Entry& entry) {
  policy_->RemoveCandidate(CacheTier::kDisk, entry.key_id);
  policy_->Release(CacheTier::kDisk, entry.key_id);
}

}  // namespace kvkeep::disk
