#include "tools/replay/simulation/timed_store.h"

#include <list>
#include <map>
#include <ranges>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace kvkeep::sim {

struct Shelf {
  struct Item {
    StoredBlock block;  // Its payload is `bytes`.
    std::vector<std::byte> bytes;
  };

  int64_t spare_bytes = 0;
  std::list<Item> items;  // The most recently used first.
  std::unordered_map<Digest, std::list<Item>::iterator, DigestHash> by_id;
  std::map<Digest, std::string> secrets;
};

namespace {

// Nothing in a simulation is damaged, erased or expired.
class TimedStore final : public BlockStore {
 public:
  TimedStore(std::shared_ptr<Shelf> shelf, TimedIo& io, int64_t read_bytes_per_second)
      : shelf_(std::move(shelf)),
        io_(io),
        byte_time_(1 / static_cast<double>(read_bytes_per_second)) {}

  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Deadline deadline) override {
    for (const BlockName& name : std::views::reverse(names)) {
      if (const auto entry = shelf_->by_id.find(name.id); entry != shelf_->by_id.end()) {
        shelf_->items.splice(shelf_->items.begin(), shelf_->items, entry->second);
      }
    }
    return Peek(names, deadline);
  }

  Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline /*deadline*/) override {
    std::vector<bool> present(names.size());
    for (size_t i = 0; i < names.size(); ++i) present[i] = shelf_->by_id.contains(names[i].id);
    return present;
  }

  Status Read(std::span<const BlockName> names, Deadline /*deadline*/,
              const std::function<void(size_t, const StoredBlock&)>& found) override {
    for (size_t i = 0; i < names.size(); ++i) {
      if (const auto entry = shelf_->by_id.find(names[i].id); entry != shelf_->by_id.end()) {
        io_.Spend(byte_time_ * entry->second->bytes.size());
        found(i, entry->second->block);
      }
    }
    return {};
  }

  Status Write(std::span<const StoredBlock> blocks, int64_t /*quota_bytes*/,
               Deadline /*deadline*/) override {
    for (const StoredBlock& block : blocks) {
      if (shelf_->by_id.contains(block.name.id)) continue;
      shelf_->items.push_front({block, {block.payload.begin(), block.payload.end()}});
      shelf_->items.front().block.payload = shelf_->items.front().bytes;
      shelf_->by_id[block.name.id] = shelf_->items.begin();
      shelf_->spare_bytes -= std::ssize(block.payload);
    }
    for (; shelf_->spare_bytes < 0; shelf_->items.pop_back()) {
      shelf_->spare_bytes += std::ssize(shelf_->items.back().bytes);
      shelf_->by_id.erase(shelf_->items.back().block.name.id);
    }
    return {};
  }

  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                              Deadline /*deadline*/) override {
    std::vector<std::string> records(names.size());
    for (size_t i = 0; i < names.size(); ++i) records[i] = shelf_->secrets[names[i]];
    return records;
  }

  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired,
                          Deadline /*deadline*/) override {
    std::string& record = shelf_->secrets[name];
    const bool is_expected = record == expected;
    if (is_expected) record = desired;
    return is_expected;
  }

  std::map<Digest, std::string> SecretsInMemory() const override { return {}; }
  Status Flush() override { return {}; }
  Status Remove(const BlockName& /*name*/, Deadline /*deadline*/) override { return {}; }
  Status EraseOwner(const OwnerTag& /*owner*/, Deadline /*deadline*/) override { return {}; }
  Status Expire() override { return {}; }
  Result<std::vector<std::string>> OtherNumericsIds(Deadline /*deadline*/) override { return {}; }
  StoreStats stats() const override { return {}; }

 private:
  const std::shared_ptr<Shelf> shelf_;
  TimedIo& io_;
  const Seconds byte_time_;
};

}  // namespace

std::shared_ptr<Shelf> MakeShelf(int64_t capacity_bytes) {
  return std::make_shared<Shelf>(Shelf{.spare_bytes = capacity_bytes});
}

std::unique_ptr<BlockStore> OpenTimedStore(std::shared_ptr<Shelf> shelf, TimedIo& io,
                                           int64_t read_bytes_per_second) {
  return std::make_unique<TimedStore>(std::move(shelf), io, read_bytes_per_second);
}

}  // namespace kvkeep::sim
