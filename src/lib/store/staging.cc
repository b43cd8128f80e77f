#include "lib/store/staging.h"

#include <algorithm>
#include <utility>

#include "lib/store/cipher.h"

namespace kvkeep {

bool Staging::HasRoom(size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  return queue_.empty() || bytes_ + static_cast<int64_t>(bytes) <= capacity_bytes_;
}

void Staging::Add(std::shared_ptr<const Owner> owner, const BlockKey& key, WallTime used_at,
                  std::span<const std::byte> page) {
  std::vector<std::byte> buffer = TakeBuffer(page.size());
  buffer.assign(page.begin(), page.end());
  // A reader may hold the block past Pop, so whoever lets go of it last recycles the buffer.
  std::shared_ptr<const StagedBlock> block(
      new StagedBlock{std::move(owner), key, used_at, std::move(buffer)},
      [this](StagedBlock* done) {
        Recycle(std::move(done->bytes));
        delete done;
      });
  const std::scoped_lock lock(mutex_);
  if (!by_key_.try_emplace(block->key, block).second) return;
  bytes_ += std::ssize(block->bytes);
  queue_.push_back(std::move(block));
}

std::shared_ptr<const StagedBlock> Staging::Find(const BlockKey& key) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = by_key_.find(key);
  return entry == by_key_.end() ? nullptr : entry->second;
}

int64_t Staging::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(queue_);
}

Staging::Batch Staging::Front(size_t max_bytes) const {
  const std::scoped_lock lock(mutex_);
  Batch batch;
  size_t bytes = 0;
  for (const auto& block : queue_) {
    if (bytes >= max_bytes || block->owner != queue_.front()->owner) break;
    batch.push_back(block);
    bytes += block->bytes.size();
  }
  return batch;
}

void Staging::Pop(size_t count) {
  const std::scoped_lock lock(mutex_);
  for (; count > 0; --count) {
    bytes_ -= std::ssize(queue_.front()->bytes);
    by_key_.erase(queue_.front()->key);
    queue_.pop_front();
  }
}

// A new buffer takes the place of spares of other sizes, so staged and spare bytes share the bound.
std::vector<std::byte> Staging::TakeBuffer(size_t size) {
  const std::scoped_lock lock(spare_mutex_);
  const auto found =
      std::ranges::find_if(spare_, [&](const auto& spare) { return spare.size() == size; });
  if (found == spare_.end()) {
    spare_.clear();
    return {};
  }
  std::swap(*found, spare_.back());
  std::vector<std::byte> buffer = std::move(spare_.back());
  spare_.pop_back();
  return buffer;
}

void Staging::Recycle(std::vector<std::byte> buffer) {
  Wipe(buffer);
  const std::scoped_lock lock(spare_mutex_);
  spare_.push_back(std::move(buffer));
}

}  // namespace kvkeep
