#include "lib/store/store_eraser.h"

#include <optional>
#include <utility>

namespace kvkeep {
namespace {

// The first to end may have begun before the erasure, and have missed a tenant that came between.
constexpr int kListings = 2;

}  // namespace

StoreEraser::StoreEraser(BlockStore& store, Keyring& keyring, ErasureLedger* ledger,
                         std::string location)
    : store_(store), keyring_(keyring), ledger_(ledger), location_(std::move(location)) {
  if (ledger_ == nullptr) return;
  retired_ = recorded_ = ledger_->LoadGarbage(location_);
  marked_ = ledger_->IsErasingAll(location_);
  if (!marked_) return;
  listings_left_ = kListings;
  keyring_.set_erasing_all(true);
}

void StoreEraser::AddRetired(const OwnerTag& tag) {
  const std::scoped_lock lock(mutex_);
  retired_.insert(tag);
}

void StoreEraser::AddDisplaced(const OwnerTag& tag) {
  const std::scoped_lock lock(mutex_);
  queued_.insert(tag);
}

void StoreEraser::AddEveryOwner() {
  const std::set<OwnerTag> owners = store_.ListOwners(Deadline::max()).value();
  const std::scoped_lock lock(mutex_);
  retired_.insert(owners.begin(), owners.end());
}

Status StoreEraser::AddUnknownTenants() {
  const std::scoped_lock marker_lock(marker_mutex_);
  marked_ = true;
  {
    const std::scoped_lock lock(mutex_);
    listings_left_ = kListings;
    keyring_.set_erasing_all(true);
  }
  return ledger_ == nullptr ? Status() : ledger_->SetErasingAll(location_, true);
}

int64_t StoreEraser::pending() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(retired_) + std::ssize(queued_) + std::ssize(deleting_) + std::ssize(deleted_) +
         std::ssize(persisting_) + (listings_left_ > 0 ? 1 : 0);
}

Status StoreEraser::BeginPass(Deadline deadline) {
  std::unique_lock lock(mutex_);
  // Only what was retired before this pass: its sync replaces those secrets before Delete runs.
  queued_.merge(std::exchange(retired_, {}));
  while (listings_left_ > 0) {
    lock.unlock();
    const auto records = store_.ListSecrets(deadline);
    if (!records || !*records) return records.map([](const auto& /*unfinished*/) {});
    for (const auto& [name, record] : **records) {
      const std::optional<TenantSecret> stored = keyring_.Open(name, record);
      if (!stored) continue;  // It is under another cache key.
      const OwnerTag tag = Owner::TagOf(stored->value);
      if (keyring_.Current(name)->tag() != tag) AddDisplaced(tag);
    }
    if (Status added = AddOwnersWithoutSecret(deadline); !added) return added;
    lock.lock();
    if (--listings_left_ == 0) keyring_.set_erasing_all(false);
  }
  return {};
}

// Such as one whose secret was evicted, or was replaced by a server that died before it deleted.
Status StoreEraser::AddOwnersWithoutSecret(Deadline deadline) {
  return store_.ListOwners(deadline).map([&](std::set<OwnerTag> owners) {
    for (const auto& [name, generation] : keyring_.Generations()) {
      owners.erase(keyring_.Current(name)->tag());
    }
    const std::scoped_lock lock(mutex_);
    queued_.merge(owners);
  });
}

Status StoreEraser::Record() {
  if (ledger_ == nullptr) return {};
  const std::scoped_lock marker_lock(marker_mutex_);
  std::unique_lock lock(mutex_);
  const bool all_known = listings_left_ == 0;
  std::set<OwnerTag> tags = Unfinished();
  lock.unlock();
  // Secrets before garbage, so that no restart deletes blocks under a secret that it still uses.
  if (Status synced = ledger_->Sync(); !synced) return synced;
  if (tags != recorded_) {
    if (Status saved = ledger_->UpdateGarbage(location_, recorded_, tags); !saved) return saved;
    recorded_ = std::move(tags);
  }
  // Last, since the new secrets take its place.
  if (!all_known || !std::exchange(marked_, false)) return {};
  return ledger_->SetErasingAll(location_, false);
}

Status StoreEraser::Delete(Deadline deadline) {
  std::unique_lock lock(mutex_);
  while (!deleting_.empty() || !queued_.empty()) {
    if (deleting_.empty()) deleting_.swap(queued_);
    lock.unlock();
    if (Status erased = store_.EraseOwners(deleting_, deadline); !erased) return erased;
    lock.lock();
    deleted_.merge(std::exchange(deleting_, {}));
  }
  return {};
}

Result<int64_t> StoreEraser::Persist(int64_t pass, Deadline deadline) {
  std::unique_lock lock(mutex_);
  // No pass is complete while the store may have tenants that have not been found.
  if (listings_left_ > 0) return complete_pass_;
  while (!persisting_.empty() || !deleted_.empty()) {
    if (persisting_.empty()) {
      persisting_.swap(deleted_);
      persisting_pass_ = pass;
    }
    lock.unlock();
    const Result<bool> persisted = store_.PersistErasures(deadline);
    if (!persisted) return Fail(persisted.error());
    if (!*persisted) return complete_pass_;
    lock.lock();
    persisting_.clear();
    complete_pass_ = persisting_pass_;
  }
  return complete_pass_ = pass;
}

std::set<OwnerTag> StoreEraser::Unfinished() const {
  std::set<OwnerTag> tags;
  for (const auto* stage : {&retired_, &queued_, &deleting_, &deleted_, &persisting_}) {
    tags.insert(stage->begin(), stage->end());
  }
  return tags;
}

}  // namespace kvkeep
