#include "tools/replay/disk_order.h"

#include "lib/base/check.h"

namespace kvkeep {

void DiskOrder::Add(uint32_t block, uint64_t key) {
  GrowTo(entries_, block).is_stored = true;
  by_recency_.PushBack(links_, block);
  ++size_;
  if (!policy_) return;
  Enrol(block, key);
  policy_->NoteWrite();
}

void DiskOrder::SetKey(uint32_t block, uint64_t key) {
  if (!policy_ || entries_[block].key == key) return;
  Withdraw(block);
  Enrol(block, key);
}

void DiskOrder::Touch(uint32_t block) {
  by_recency_.Remove(links_, block);
  by_recency_.PushBack(links_, block);
}

uint32_t DiskOrder::Evict() {
  KVKEEP_CHECK(size_ > 0);
  uint32_t block = by_recency_.front();
  if (policy_) {
    block = block_of_[policy_->DiskVictim(entries_[block].key_id)];
    Withdraw(block);
  }
  entries_[block].is_stored = false;
  by_recency_.Remove(links_, block);
  --size_;
  return block;
}

void DiskOrder::Enrol(uint32_t block, uint64_t key) {
  Entry& entry = entries_[block];
  entry.key = key;
  entry.key_id = policy_->Hold(CacheTier::kDisk, key);
  GrowTo(block_of_, entry.key_id) = block;
  policy_->AddCandidates(CacheTier::kDisk, {&entry.key_id, 1});
}

void DiskOrder::Withdraw(uint32_t block) {
  policy_->RemoveCandidate(CacheTier::kDisk, entries_[block].key_id);
  policy_->Release(CacheTier::kDisk, entries_[block].key_id);
}

}  // namespace kvkeep
