#include "tools/replay/simulation/timed_io.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <ranges>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tools/replay/disk_order.h"

namespace kvkeep::sim {

struct StoreContents {
  struct Item {
    StoredBlock block;  // Its payload is `bytes`.
    std::vector<std::byte> bytes;
  };

  int64_t spare_bytes = 0;
  std::deque<Item> items;  // [slot]
  std::vector<uint32_t> free_slots;
  std::unordered_map<Digest, uint32_t, DigestHash> by_id;
  DiskOrder order;  // Of the slots.
  std::map<Digest, std::string> secrets;
};

namespace {

// Nothing in a simulation is damaged, erased or expired.
class TimedStore final : public BlockStore {
 public:
  TimedStore(std::shared_ptr<StoreContents> contents, TimedIo& io, int64_t read_bytes_per_second)
      : contents_(std::move(contents)),
        io_(io),
        byte_time_(1 / static_cast<double>(read_bytes_per_second)) {}

  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Deadline deadline) override {
    // In reverse, so that a prefix's head is the last of it to be evicted.
    for (const BlockName& name : std::views::reverse(names)) {
      if (const auto entry = contents_->by_id.find(name.id); entry != contents_->by_id.end()) {
        contents_->order.Touch(entry->second);
      }
    }
    return Peek(names, deadline);
  }

  Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline /*deadline*/) override {
    std::vector<bool> present(names.size());
    for (size_t i = 0; i < names.size(); ++i) present[i] = contents_->by_id.contains(names[i].id);
    return present;
  }

  Status Read(std::span<const BlockName> names, Deadline /*deadline*/,
              const std::function<void(size_t, const StoredBlock&)>& found) override {
    for (size_t i = 0; i < names.size(); ++i) {
      if (const auto entry = contents_->by_id.find(names[i].id); entry != contents_->by_id.end()) {
        const StoredBlock& block = contents_->items[entry->second].block;
        io_.Spend(byte_time_ * block.payload.size());
        found(i, block);
      }
    }
    return {};
  }

  Status Write(std::span<const StoredBlock> blocks, int64_t /*quota_bytes*/,
               Deadline /*deadline*/) override {
    // Room is made for the whole batch first, since the policy cannot tell what the new blocks are.
    std::vector<const StoredBlock*> missing;
    int64_t bytes = 0;
    for (const StoredBlock& block : blocks) {
      if (contents_->by_id.contains(block.name.id)) continue;
      missing.push_back(&block);
      bytes += std::ssize(block.payload);
    }
    while (contents_->spare_bytes < bytes && contents_->order.size() > 0) Evict();
    for (const StoredBlock* block : missing) {
      if (std::ssize(block->payload) <= contents_->spare_bytes) Add(*block);
    }
    return {};
  }

  void EvictBy(const std::shared_ptr<TierPolicy>& policy) override {
    contents_->order.set_policy(policy);
  }

  void SetKeys(std::span<const BlockName> names, std::span<const Digest> keys) override {
    for (size_t i = 0; i < names.size(); ++i) {
      if (const auto entry = contents_->by_id.find(names[i].id); entry != contents_->by_id.end()) {
        contents_->order.SetKey(entry->second, DigestHash()(keys[i]));
      }
    }
  }

  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                              Deadline /*deadline*/) override {
    std::vector<std::string> records(names.size());
    for (size_t i = 0; i < names.size(); ++i) records[i] = contents_->secrets[names[i]];
    return records;
  }

  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired,
                          Deadline /*deadline*/) override {
    std::string& record = contents_->secrets[name];
    const bool is_expected = record == expected;
    if (is_expected) record = desired;
    return is_expected;
  }

  std::map<Digest, std::string> SecretsInMemory() const override { return {}; }
  Status Flush() override { return {}; }
  Status Remove(const BlockName& /*name*/, Deadline /*deadline*/) override { return {}; }
  Status EraseOwners(const std::set<OwnerTag>& /*owners*/, Deadline /*deadline*/) override {
    return {};
  }
  Status Expire() override { return {}; }
  Result<std::vector<std::string>> OtherNumericsIds(Deadline /*deadline*/) override { return {}; }
  BlockStoreStats stats() const override { return {}; }

 private:
  void Add(const StoredBlock& block) {
    std::vector<uint32_t>& free_slots = contents_->free_slots;
    if (free_slots.empty()) {
      free_slots.push_back(static_cast<uint32_t>(contents_->items.size()));
      contents_->items.emplace_back();
    }
    const uint32_t slot = free_slots.back();
    if (!contents_->by_id.emplace(block.name.id, slot).second) return;
    free_slots.pop_back();
    StoreContents::Item& item = contents_->items[slot];
    item = {block, {block.payload.begin(), block.payload.end()}};
    item.block.payload = item.bytes;
    contents_->order.Add(slot, DigestHash()(block.name.id));
    contents_->spare_bytes -= std::ssize(item.bytes);
  }

  void Evict() {
    const uint32_t slot = contents_->free_slots.emplace_back(contents_->order.Evict());
    const StoreContents::Item item = std::exchange(contents_->items[slot], {});
    contents_->by_id.erase(item.block.name.id);
    contents_->spare_bytes += std::ssize(item.bytes);
  }

  const std::shared_ptr<StoreContents> contents_;
  TimedIo& io_;
  const Seconds byte_time_;
};

}  // namespace

class TimedIo::Queue final : public TaskQueue {
 public:
  explicit Queue(TimedIo& io) : io_(io) { io_.queues_.push_back(this); }
  ~Queue() override { std::erase(io_.queues_, this); }

  void Post(std::function<void()> task) override { tasks_.emplace_back(io_.now_, std::move(task)); }

  void Drain() override {
    while (!tasks_.empty()) RunNext();
  }

  Instant NextStart() const {
    return tasks_.empty() ? Instant::max() : std::max(tasks_.front().first, free_at_);
  }

  void RunNext() {
    io_.now_ = NextStart();
    const std::function<void()> task = std::move(tasks_.front().second);
    tasks_.pop_front();
    task();
    free_at_ = io_.now_;
  }

 private:
  TimedIo& io_;
  Instant free_at_;
  std::deque<std::pair<Instant, std::function<void()>>> tasks_;  // With when each was posted.
};

std::unique_ptr<TaskQueue> TimedIo::MakeQueue() { return std::make_unique<Queue>(*this); }

Instant TimedIo::NextStart() const {
  return queues_.empty() ? Instant::max() : Next()->NextStart();
}

void TimedIo::RunNext() { Next()->RunNext(); }

TimedIo::Queue* TimedIo::Next() const { return std::ranges::min(queues_, {}, &Queue::NextStart); }

std::shared_ptr<StoreContents> MakeStoreContents(int64_t capacity_bytes) {
  return std::make_shared<StoreContents>(StoreContents{.spare_bytes = capacity_bytes});
}

std::unique_ptr<BlockStore> OpenTimedStore(std::shared_ptr<StoreContents> contents, TimedIo& io,
                                           int64_t read_bytes_per_second) {
  return std::make_unique<TimedStore>(std::move(contents), io, read_bytes_per_second);
}

}  // namespace kvkeep::sim
