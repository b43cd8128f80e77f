#include "lib/store/tier_reader.h"

#include <algorithm>
#include <utility>

namespace kvkeep {
namespace {

constexpr int32_t kMaxTasks = 4096;  // Reached only when a disk hangs.

}  // namespace

TierReader::TierReader(TierLink& link, std::unique_ptr<TaskQueue> queue, int64_t batch_bytes)
    : link_(link), batch_bytes_(batch_bytes), queue_(std::move(queue)) {}

bool TierReader::usable() const {
  return tasks_ < kMaxTasks && !backoff_.active(link_.context().now());
}

void TierReader::RecheckSecrets(std::span<const Digest> tenant_names, Deadline deadline) {
  if (!usable()) return;
  const Status synced = link_.SyncSecrets(tenant_names, deadline);
  if (!synced) Failed(synced.error());
}

std::vector<bool> TierReader::Contains(const Owner& owner, std::span<const BlockKey> keys,
                                       Deadline deadline, Recency recency) {
  std::vector<bool> found(keys.size());
  if (keys.empty() || !usable()) return found;
  // Staged blocks first: one that is written in between is then seen in the store.
  std::vector<BlockName> names;
  names.reserve(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    found[i] = link_.staging().Find(keys[i]) != nullptr;
    names.push_back(owner.NameOf(keys[i]));
  }
  AddStored(names, deadline, recency, found);
  if (recency == Recency::kRenew) link_.store().SetKeys(names, keys);
  return found;
}

std::vector<bool> TierReader::Contains(std::span<const BlockName> names, Deadline deadline,
                                       Recency recency) {
  std::vector<bool> found(names.size());
  if (names.empty() || !usable()) return found;
  if (link_.staging().size() > 0) {
    for (size_t i = 0; i < names.size(); ++i) found[i] = !!link_.staging().Find(names[i].id);
  }
  AddStored(names, deadline, recency, found);
  return found;
}

void TierReader::Renew(const Owner& owner, std::span<const BlockKey> keys, Deadline deadline) {
  if (keys.empty() || !usable()) return;
  std::vector<BlockName> names;
  names.reserve(keys.size());
  for (const BlockKey& key : keys) names.push_back(owner.NameOf(key));
  const Status renewed = link_.store().Renew(names, deadline);
  if (!renewed) Failed(renewed.error());
}

void TierReader::AddStored(std::span<const BlockName> names, Deadline deadline, Recency recency,
                           std::vector<bool>& found) {
  const Result<std::vector<bool>> stored = recency == Recency::kRenew
                                               ? link_.store().Contains(names, deadline)
                                               : link_.store().Peek(names, deadline);
  if (!stored) Failed(stored.error());
  for (size_t i = 0; stored && i < names.size(); ++i) found[i] = found[i] || (*stored)[i];
}

bool TierReader::ReadInto(std::span<const BlockName> names, Deadline deadline,
                          const std::function<std::span<std::byte>(size_t, size_t)>& place,
                          const std::function<void(size_t, const StoredBlock&)>& found) {
  if (names.empty()) return true;
  if (!usable()) return false;
  const Status status = link_.store().ReadInto(names, deadline, place, found);
  if (!status) Failed(status.error());
  return status.has_value();
}

void TierReader::Start(const std::shared_ptr<Load>& load) {
  const size_t tasks = std::min<size_t>(kReaderThreads, load->targets().size());
  for (size_t i = 0; i < tasks; ++i) Post(load);
}

// A task reads one batch and goes to the back of the queue, which makes loads share the threads.
void TierReader::Post(const std::shared_ptr<Load>& load) {
  ++tasks_;
  queue_->Post([this, load] {
    --tasks_;
    // Over a network, more round trips would cost more than smaller batches save.
    const bool is_local = link_.reach() == Keyring::Reach::kLocal;
    const Load::Batch batch =
        load->TakeBatch(is_local ? (batch_bytes_ + 3) / 4 : batch_bytes_, batch_bytes_);
    if (batch.begin == batch.end) return;
    ReadBatch(*load, batch);
    if (load->Settle(batch, link_.context().now())) {
      link_.context().wake();
    } else {
      Post(load);
    }
  });
}

void TierReader::ReadBatch(Load& load, Load::Batch batch) {
  std::vector<size_t> indices;
  std::vector<BlockName> names;
  size_t bytes = 0;
  for (size_t index = batch.begin; index < batch.end; ++index) {
    const BlockKey& key = load.targets()[index].key;
    if (const auto staged = link_.staging().Find(key)) {
      load.Fill(index, [&](std::span<std::byte> page) {
        std::ranges::copy(staged->bytes, page.begin());
        return true;
      });
    } else {
      indices.push_back(index);
      bytes += load.targets()[index].bytes;
      names.push_back(load.owner().NameOf(key));
    }
  }
  if (names.empty() || !usable()) return;

  const Deadline deadline = link_.context().now() + TransferTimeout(bytes);
  std::vector<BlockName> damaged;
  Status status = link_.store().Read(names, deadline, [&](size_t i, const StoredBlock& block) {
    const bool whole = load.Fill(indices[i], [&](std::span<std::byte> page) {
      return load.owner().OpenBlock(load.targets()[indices[i]].key, block, page);
    });
    if (!whole) damaged.push_back(names[i]);
  });
  // A store writes only what it lacks, so a damaged block would otherwise stay a miss for good.
  for (const BlockName& name : damaged) {
    link_.ReportError("a block failed verification, and was dropped");
    if (status) status = link_.store().Remove(name, deadline);
  }
  if (!status) Failed(status.error());
}

void TierReader::Failed(const Error& error) {
  backoff_.Start(link_.context().now());
  link_.ReportError(error.message);
}

}  // namespace kvkeep
