#include "tiers/tier_writer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

constexpr size_t kWriteBatchBytes = size_t{4} << 20;

}  // namespace

TierWriter::TierWriter(TierLink& link, std::unique_ptr<TaskQueue> queue)
    : link_(link), queue_(std::move(queue)) {}

bool TierWriter::CanWrite(size_t bytes) const {
  return !rest_.resting(link_.context().now()) && link_.staging().HasRoom(bytes);
}

void TierWriter::Write(std::shared_ptr<const Owner> owner, const BlockKey& key, Instant used_at,
                       std::span<const std::byte> page) {
  const WallTime wall_time =
      WallNow() - std::chrono::ceil<std::chrono::milliseconds>(link_.context().now() - used_at);
  link_.staging().Add(std::move(owner), key, wall_time, page);
  Schedule();
}

int64_t TierWriter::RequestUpkeep() {
  const int64_t ticket = ++upkeep_requested_;
  Schedule();
  return ticket;
}

TierWriter::Upkeep TierWriter::upkeep(int64_t ticket) const {
  if (upkeep_attempted_ < ticket) return Upkeep::kWaiting;
  return upkeep_done_ >= ticket ? Upkeep::kDone : Upkeep::kFailed;
}

// At most one task waits, however long the store hangs.
void TierWriter::Schedule() {
  if (!scheduled_.exchange(true)) queue_->Post([this] { Work(); });
}

void TierWriter::Work() {
  scheduled_ = false;
  if (const int64_t ticket = upkeep_requested_; ticket > upkeep_attempted_) {
    if (Check(DoUpkeep())) upkeep_done_ = ticket;
    upkeep_attempted_ = ticket;
  }
  if (const Staging::Batch batch = link_.staging().Front(kWriteBatchBytes); !batch.empty()) {
    if (rest_.resting(link_.context().now()) || !Check(WriteBatch(batch))) {
      lost_blocks_ += std::ssize(batch);
    }
    link_.staging().Pop(batch.size());
    if (link_.staging().size() > 0) {
      Schedule();
    } else {
      Check(link_.store().Flush());
    }
  }
  link_.context().wake();
}

Status TierWriter::WriteBatch(const Staging::Batch& batch) {
  const Owner& owner = *batch.front()->owner;
  const Deadline deadline = link_.context().now() + kBackgroundTimeout;
  // Blocks are useless without their secret, and must not be written under one that is erased.
  if (Status synced = link_.SyncSecrets({&owner.tenant_name(), 1}, deadline); !synced)
    return synced;
  if (owner.retired()) return {};

  size_t bytes = 0;
  for (const auto& staged : batch) bytes += staged->bytes.size();
  if (sealed_.bytes().size() < bytes) sealed_ = kernels::Buffer(static_cast<int64_t>(2 * bytes));
  std::span<std::byte> free = sealed_.bytes();
  std::vector<StoredBlock> blocks;
  blocks.reserve(batch.size());
  for (const auto& staged : batch) {
    blocks.push_back(owner.SealBlock(staged->key, staged->used_at, staged->bytes,
                                     free.first(staged->bytes.size())));
    free = free.subspan(staged->bytes.size());
  }
  return link_.store().Write(blocks, owner.cache_owner().quota_bytes, deadline).and_then([&] {
    return link_.constants() != nullptr ? link_.constants()->Keep(link_.store(), deadline)
                                        : Status();
  });
}

Status TierWriter::DoUpkeep() {
  const TierContext& context = link_.context();
  if (context.ledger != nullptr) {
    // The tier can still be erased, so this is no reason to stop.
    if (const Status saved = context.ledger->Save(); !saved)
      link_.ReportError(saved.error().message);
  }
  std::vector<Digest> names;
  for (const auto& [name, generation] : context.keyring.Generations()) names.push_back(name);
  // Whatever can be deleted is, even if some secret cannot be replaced.
  Status synced = link_.SyncSecrets(names, context.now() + kBackgroundTimeout);
  if (Status erased = link_.EraseGarbage(); !synced || !erased) return synced ? erased : synced;

  if (!numerics_reported_) {
    const auto others = link_.store().OtherNumericsIds(context.now() + kBackgroundTimeout);
    if (!others) return Fail(others.error());
    numerics_reported_ = true;
    if (!others->empty()) {
      context.notify(fmt::format(
          "The {} cache has blocks with another numerics fingerprint ({}). They stay whole and are "
          "misses. --numerics-id adopts a fingerprint, and gives up bit-identical answers.",
          link_.name(), fmt::join(*others, ", ")));
    }
  }
  return link_.store().Expire();
}

bool TierWriter::Check(const Status& status) {
  if (!status) {
    rest_.Start(link_.context().now());
    link_.ReportError(status.error().message);
  }
  return status.has_value();
}

}  // namespace kvkeep
