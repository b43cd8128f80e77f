#include "support/fake_store.h"

#include <algorithm>
#include <set>
#include <utility>

#include "lib/policy/tier_policy.h"

namespace kvkeep {
namespace {

class FakeStore final : public BlockStore {
 public:
  FakeStore(std::shared_ptr<FakeStorage> storage, std::string numerics_id)
      : storage_(std::move(storage)), numerics_id_(std::move(numerics_id)) {}

  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                              Deadline /*deadline*/) override {
    return Up().map([&] {
      std::vector<std::string> records;
      records.reserve(names.size());
      for (const Digest& name : names) records.push_back(storage_->secrets[name]);
      return records;
    });
  }

  std::map<Digest, std::string> SecretsInMemory() const override { return storage_->secrets; }

  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired,
                          Deadline /*deadline*/) override {
    return Up().and_then([&]() -> Result<bool> {
      if (storage_->secrets[name] != expected) return false;
      storage_->secrets[name] = desired;
      if (storage_->swaps_go_unanswered) return Fail(ErrorCode::kUnavailable, "no answer");
      return true;
    });
  }

  Result<std::optional<std::map<Digest, std::string>>> ListSecrets(Deadline /*deadline*/) override {
    return Up().map([&] { return std::optional(storage_->secrets); });
  }

  Result<bool> PersistErasures(Deadline /*deadline*/) override {
    return Up().map([&] { return !storage_->still_persisting; });
  }

  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Deadline deadline) override {
    storage_->blocks_touched += std::ssize(names);
    return Peek(names, deadline);
  }

  Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline /*deadline*/) override {
    storage_->blocks_asked += std::ssize(names);
    return Up().map([&] {
      std::vector<bool> found;
      for (const BlockName& name : names) found.push_back(storage_->blocks.contains(name.id));
      return found;
    });
  }

  bool follows_requests() const override { return storage_->follows_requests; }

  Status Renew(std::span<const BlockName> names, Deadline deadline) override {
    storage_->blocks_renewed += std::ssize(names);
    return BlockStore::Renew(names, deadline);
  }

  Status Read(std::span<const BlockName> names, Deadline /*deadline*/,
              const std::function<void(size_t, const StoredBlock&)>& found) override {
    return Up().map([&] {
      for (size_t i = 0; i < names.size() && !storage_->reads_find_nothing; ++i) {
        const auto entry = storage_->blocks.find(names[i].id);
        if (entry == storage_->blocks.end()) continue;
        ++storage_->blocks_read;
        found(i, {names[i], entry->second.used_at, entry->second.seal, entry->second.payload});
      }
    });
  }

  Status Write(std::span<const StoredBlock> blocks, int64_t /*quota_bytes*/,
               Deadline /*deadline*/) override {
    if (storage_->full) return Fail(ErrorCode::kIo, "no space");
    return Up().map([&] {
      for (const StoredBlock& block : blocks) {
        ++storage_->blocks_offered;
        if (!storage_->blocks.contains(block.name.id)) MakeRoomFor(block.name.id);
        if (storage_->watcher && !storage_->blocks.contains(block.name.id)) {
          storage_->watcher(block.name, block.used_at, /*stored=*/true);
        }
        storage_->blocks.insert({block.name.id,
                                 {block.name.owner,
                                  block.used_at,
                                  block.seal,
                                  {block.payload.begin(), block.payload.end()},
                                  numerics_id_,
                                  storage_->blocks_offered}});
      }
    });
  }

  Status Flush() override { return Up(); }

  Status Remove(const BlockName& name, Deadline /*deadline*/) override {
    return Up().map([&] {
      if (storage_->blocks.erase(name.id) > 0 && storage_->watcher)
        storage_->watcher(name, {}, /*stored=*/false);
    });
  }

  Status EraseOwners(const std::set<OwnerTag>& owners, Deadline /*deadline*/) override {
    if (storage_->erasure_fails) return Fail(ErrorCode::kUnavailable, "out of time");
    return Up().map([&] {
      storage_->RemoveIf([&](const auto& entry) { return owners.contains(entry.owner); });
    });
  }

  Status Expire() override { return Up(); }

  Result<std::vector<std::string>> OtherNumericsIds(Deadline /*deadline*/) override {
    return Up().map([&] {
      std::set<std::string> ids;
      for (const auto& [id, entry] : storage_->blocks) ids.insert(entry.numerics_id);
      ids.erase(numerics_id_);
      return std::vector(ids.begin(), ids.end());
    });
  }

  BlockStoreStats stats() const override { return {.evicted_blocks = evicted_blocks_}; }

  void Watch(const BlockWatcher& watcher) override {
    storage_->watcher = watcher;
    if (!watcher) return;
    for (const auto& [id, entry] : storage_->blocks)
      watcher({entry.owner, id}, entry.used_at, true);
  }

  void EvictBy(const std::shared_ptr<TierPolicy>& policy) override {
    if (storage_->max_blocks == SIZE_MAX) return;
    policy_ = policy;
    std::map<int64_t, Digest> by_serial;  // Names are random, so their order follows no seed.
    for (const auto& [id, entry] : storage_->blocks) by_serial[entry.serial] = id;
    for (const auto& [serial, id] : by_serial) Enrol(id, DigestHash()(id));
  }

  void SetKeys(std::span<const BlockName> names, std::span<const Digest> keys) override {
    for (size_t i = 0; i < names.size(); ++i) {
      if (!key_ids_.contains(names[i].id)) continue;
      Withdraw(names[i].id);
      Enrol(names[i].id, DigestHash()(keys[i]));
    }
  }

 private:
  void MakeRoomFor(const Digest& id) {
    auto& blocks = storage_->blocks;
    std::map<KeyId, Digest> removed;
    for (const auto& [name, held] : key_ids_) {
      if (!blocks.contains(name)) removed[held] = name;
    }
    for (const auto& [held, name] : removed) Withdraw(name);
    if (blocks.size() >= storage_->max_blocks) {
      const auto serial_of = [](const auto& block) { return block.second.serial; };
      Digest victim = std::ranges::min_element(blocks, {}, serial_of)->first;
      if (policy_) {
        const KeyId chosen = policy_->DiskVictim(key_ids_.at(victim));
        victim = std::ranges::find(key_ids_, chosen, &KeyIds::value_type::second)->first;
        Withdraw(victim);
      }
      ++evicted_blocks_;
      const int64_t serial = blocks.at(victim).serial;
      storage_->RemoveIf([&](const FakeStorage::Entry& entry) { return entry.serial == serial; });
    }
    if (!policy_) return;
    Enrol(id, DigestHash()(id));
    policy_->NoteWrite();
  }

  void Enrol(const Digest& id, uint64_t key) {
    const KeyId held = key_ids_[id] = policy_->Hold(CacheTier::kDisk, key);
    policy_->AddCandidates(CacheTier::kDisk, {&held, 1});
  }

  void Withdraw(const Digest& id) {
    const KeyId held = key_ids_.extract(id).mapped();
    policy_->RemoveCandidate(CacheTier::kDisk, held);
    policy_->Release(CacheTier::kDisk, held);
  }

  Status Up() const { return storage_->down ? Fail(ErrorCode::kUnavailable, "down") : Status(); }

  const std::shared_ptr<FakeStorage> storage_;
  const std::string numerics_id_;
  std::shared_ptr<TierPolicy> policy_;  // Null without a limit.
  using KeyIds = std::map<Digest, KeyId>;
  KeyIds key_ids_;
  int64_t evicted_blocks_ = 0;
};

}  // namespace

void FakeStorage::RemoveIf(const std::function<bool(const Entry&)>& condition) {
  std::erase_if(blocks, [&](const auto& block) {
    const auto& [id, entry] = block;
    if (!condition(entry)) return false;
    if (watcher) watcher({entry.owner, id}, entry.used_at, /*stored=*/false);
    return true;
  });
}

std::unique_ptr<BlockStore> OpenFakeStore(std::shared_ptr<FakeStorage> storage,
                                          std::string numerics_id) {
  return std::make_unique<FakeStore>(std::move(storage), std::move(numerics_id));
}

}  // namespace kvkeep
