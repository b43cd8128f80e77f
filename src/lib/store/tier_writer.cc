#include "lib/store/tier_writer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

constexpr size_t kWriteBatchBytes = size_t{4} << 20;
constexpr int kPauseForEachSecondLost = 4;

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
  if (upkeep_done_ >= ticket) return Upkeep::kDone;
  return upkeep_failed_ >= ticket ? Upkeep::kFailed : Upkeep::kWaiting;
}

std::string TierWriter::WhyNotDone(int64_t ticket) const {
  const std::scoped_lock lock(mutex_);
  return upkeep_failed_ >= ticket ? failure_ : "it is still at work";
}

// At most one task waits, however long the store hangs.
void TierWriter::Schedule() {
  if (!scheduled_.exchange(true)) queue_->Post([this] { Work(); });
}

void TierWriter::Work() {
  scheduled_ = false;
  if (const int64_t ticket = upkeep_requested_; ticket > upkeep_started_) {
    upkeep_started_ = ticket;
    DoUpkeep(ticket);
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

void TierWriter::DoUpkeep(int64_t ticket) {
  Status status = Erase();
  const bool reachable = Check(status);
  if (reachable) status = Persist(ticket);
  if (!status) {
    const std::scoped_lock lock(mutex_);
    failure_ = status.error().message;
    upkeep_failed_ = ticket;
  }
  link_.context().wake();
  if (!reachable && link_.reach() == Keyring::Reach::kShared) return;
  Check(link_.store().Expire().and_then([&] { return ReportOtherNumerics(); }));
  limit_sweep_.Continue();
}

Status TierWriter::Erase() {
  const TierContext& context = link_.context();
  Status listed = link_.eraser().BeginPass(context.now() + kBackgroundTimeout);
  Record();
  std::vector<Digest> names;
  for (const auto& [name, generation] : context.keyring.Generations()) names.push_back(name);
  const Deadline deadline = context.now() + kBackgroundTimeout;
  Status synced = link_.SyncSecrets(names, deadline).and_then([&] { return std::move(listed); });
  Record();
  // Whatever can be deleted is, even if some secret cannot be replaced, unless the store is silent.
  if (!synced && context.now() >= deadline) return synced;
  Status deleted = link_.eraser().Delete(context.now() + kBackgroundTimeout);
  return synced ? deleted : synced;
}

// A failure here is no sign that blocks cannot be written, and must leave time for them.
Status TierWriter::Persist(int64_t ticket) {
  const TierContext& context = link_.context();
  const Instant start = context.now();
  if (start < persist_again_at_) return Fail(persist_error_);
  const int64_t pending = link_.eraser().pending();
  const Result<int64_t> complete = link_.eraser().Persist(ticket, start + kBackgroundTimeout);
  if (link_.eraser().pending() != pending) Record();
  if (complete) {
    upkeep_done_ = *complete;
    return {};
  }
  persist_error_ = complete.error();
  persist_again_at_ = context.now() + kPauseForEachSecondLost * (context.now() - start);
  link_.ReportError(persist_error_.message);
  return Fail(persist_error_);
}

// The tier can still be erased if this fails, so that is no reason to stop.
void TierWriter::Record() {
  if (const Status saved = link_.eraser().Record(); !saved)
    link_.ReportError(saved.error().message);
}

Status TierWriter::ReportOtherNumerics() {
  if (numerics_reported_) return {};
  const TierContext& context = link_.context();
  const auto others = link_.store().OtherNumericsIds(context.now() + kBackgroundTimeout);
  if (!others) return Fail(others.error());
  numerics_reported_ = true;
  if (!others->empty()) {
    context.notify(fmt::format(
        "The {} cache has blocks with another numerics fingerprint ({}). They stay whole and are "
        "misses. --numerics-id adopts a fingerprint, and gives up bit-identical answers.",
        link_.name(), fmt::join(*others, ", ")));
  }
  return {};
}

bool TierWriter::Check(const Status& status) {
  if (!status) {
    rest_.Start(link_.context().now());
    link_.ReportError(status.error().message);
  }
  return status.has_value();
}

}  // namespace kvkeep
