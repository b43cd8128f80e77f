#include "lib/store/tier_writer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

constexpr size_t kWriteBatchBytes = size_t{4} << 20;
constexpr size_t kMaxRenewals = 256;
// These bound the share of the writer's time that failed persists, and sweeps, can take.
constexpr int kPauseForEachSecondLost = 4;
constexpr int kPauseForEachSecondSwept = 100;
constexpr Instant::duration kMinSweepInterval = std::chrono::minutes(1);
constexpr std::chrono::seconds kSweepRetryDelay{10};

}  // namespace

TierWriter::TierWriter(TierLink& link, std::unique_ptr<TaskQueue> queue)
    : link_(link), queue_(std::move(queue)) {}

bool TierWriter::CanWrite(size_t bytes) const {
  return !failing() && link_.staging().HasRoom(bytes);
}

void TierWriter::Write(std::shared_ptr<const Owner> owner, const BlockKey& key, Instant used_at,
                       std::span<const std::byte> page) {
  const WallTime wall_time =
      WallNow() - std::chrono::ceil<std::chrono::milliseconds>(link_.context().now() - used_at);
  link_.staging().Add(std::move(owner), key, wall_time, page);
  Schedule();
}

void TierWriter::WriteSealed(std::shared_ptr<const Owner> owner,
                             std::shared_ptr<const StoredBlock> block, int64_t quota_bytes) {
  link_.staging().AddSealed(std::move(owner), std::move(block), quota_bytes);
  Schedule();
}

void TierWriter::RenewWhenWritten(std::span<const BlockName> names) {
  const int64_t added = link_.staging().added();
  {
    const std::scoped_lock lock(mutex_);
    renewals_.emplace_back(added, std::vector(names.begin(), names.end()));
    if (renewals_.size() > kMaxRenewals) renewals_.pop_front();  // The later ones say more.
  }
  Schedule();
}

void TierWriter::RenewWritten() {
  const int64_t popped = link_.staging().popped();
  for (std::unique_lock lock(mutex_); !renewals_.empty() && renewals_.front().first <= popped;) {
    const std::vector<BlockName> names = std::move(renewals_.front().second);
    renewals_.pop_front();
    lock.unlock();
    // Only the order of eviction is at stake.
    const Deadline deadline = link_.context().now() + kBackgroundTimeout;
    if (!failing()) std::ignore = link_.store().Contains(names, deadline);
    lock.lock();
  }
}

void TierWriter::LimitRate(int64_t bytes_per_second) {
  const std::scoped_lock lock(mutex_);
  rate_ = WriteRate(bytes_per_second);
}

void TierWriter::Resume() {
  if (link_.staging().size() > 0) Schedule();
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
  // First, so that whatever is asked for during this task gets another.
  scheduled_ = false;
  if (const int64_t ticket = upkeep_requested_; ticket > upkeep_started_) {
    upkeep_started_ = ticket;
    DoUpkeep(ticket);
  }
  Staging::Batch batch = TakeTurn();
  RenewWritten();  // Those that were asked for before this batch came are older than it.
  if (!batch.empty()) {
    if (failing() || !Check(WriteBatch(batch))) {
      lost_blocks_ += std::ssize(batch);
    }
    // Only now, so that a reader finds each block in staging or in the store.
    link_.staging().Pop(std::exchange(batch, {}).size());
    if (link_.staging().size() > 0) {
      Schedule();
    } else {
      Check(link_.store().Flush());
    }
  }
  RenewWritten();
  link_.context().wake();
}

// As much of the front of staging as the rate allows.
Staging::Batch TierWriter::TakeTurn() {
  Staging::Batch batch = link_.staging().Front(kWriteBatchBytes);
  const std::scoped_lock lock(mutex_);
  rate_.Refill(link_.context().now());
  size_t count = 0;
  while (count < batch.size() && rate_.allows()) rate_.Spend(batch[count++]->size());
  batch.resize(count);
  return batch;
}

Status TierWriter::WriteBatch(const Staging::Batch& batch) {
  size_t bytes = 0;
  size_t unsealed_bytes = 0;
  for (const auto& staged : batch) {
    bytes += staged->size();
    unsealed_bytes += staged->bytes.size();
  }
  const Deadline deadline = link_.context().now() + TransferTimeout(bytes);
  const Owner* owner = batch.front()->owner.get();
  if (owner != nullptr) {
    // Blocks are useless without their secret, and must not be written under one that is erased.
    Status synced = link_.SyncSecrets({&owner->tenant_name(), 1}, deadline);
    if (!synced || owner->retired()) return synced;
  }

  if (sealed_.bytes().size() < unsealed_bytes) {
    sealed_ = kernels::Buffer(static_cast<int64_t>(2 * unsealed_bytes));
  }
  std::span<std::byte> free = sealed_.bytes();
  std::vector<StoredBlock> blocks;
  blocks.reserve(batch.size());
  std::vector<BlockName> names;  // Of an engine's blocks.
  std::vector<BlockKey> keys;
  for (const auto& staged : batch) {
    const size_t size = staged->bytes.size();
    blocks.push_back(staged->sealed ? *staged->sealed
                                    : owner->SealBlock(staged->key, staged->used_at, staged->bytes,
                                                       free.first(size)));
    free = free.subspan(size);
    if (staged->sealed) continue;
    names.push_back(blocks.back().name);
    keys.push_back(staged->key);
  }
  return link_.store().Write(blocks, batch.back()->quota_bytes, deadline).and_then([&] {
    link_.store().SetKeys(names, keys);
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
  // A store on a network that is down would make each of these wait for its deadline.
  if (!reachable && link_.reach() == Keyring::Reach::kShared) return;
  Check(link_.store().Expire().and_then([&] { return ReportOtherNumerics(); }));
  SweepLimits();
}

// The ledger is written before each step that changes the store, so that a crash forgets nothing.
Status TierWriter::Erase() {
  const TierContext& context = link_.context();
  Status listed = link_.eraser().BeginPass(context.now() + kBackgroundTimeout);
  UpdateLedger();
  std::vector<Digest> names;
  for (const auto& [name, generation] : context.keyring.Generations()) names.push_back(name);
  const Deadline deadline = context.now() + kBackgroundTimeout;
  Status synced = link_.SyncSecrets(names, deadline).and_then([&] { return std::move(listed); });
  UpdateLedger();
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
  if (link_.eraser().pending() != pending) UpdateLedger();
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
void TierWriter::UpdateLedger() {
  const Status saved = link_.eraser().Record();
  if (!saved) link_.ReportError(saved.error().message);
}

Status TierWriter::ReportOtherNumerics() {
  const TierContext& context = link_.context();
  if (numerics_reported_ || !context.has_numerics) return {};
  auto others = link_.store().OtherNumericsIds(context.now() + kBackgroundTimeout);
  if (!others) return Fail(others.error());
  numerics_reported_ = true;
  std::erase(*others, "");  // A Store's values.
  if (!others->empty()) {
    context.notify(fmt::format(
        "The {} cache has blocks with another numerics fingerprint ({}). They stay whole and are "
        "misses. --numerics-id adopts a fingerprint, and gives up bit-identical answers.",
        link_.name(), fmt::join(*others, ", ")));
  }
  return {};
}

// Goes through the store at the start, and now and then, for blocks that were written under another
// TTL or quota: by an earlier run, or by a replica with other settings. Each call does a part.
void TierWriter::SweepLimits() {
  const TierContext& context = link_.context();
  const Instant start = context.now();
  if (start < sweep_due_at_ || (!context.has_ttl && !context.keyring.has_quotas())) return;
  const Result<bool> done = ContinueSweep(start + kBackgroundTimeout);
  const Instant end = context.now();
  sweep_spent_ += end - start;
  if (!done) {
    link_.ReportError("cannot apply the TTL and quotas to older blocks: " + done.error().message);
    sweep_due_at_ = end + kSweepRetryDelay;
  } else if (*done) {
    sweep_quota_bytes_.reset();
    sweep_due_at_ = end + std::max(kMinSweepInterval,
                                   kPauseForEachSecondSwept * std::exchange(sweep_spent_, {}));
  }
}

// The blocks of other cache keys are left alone, as their owners are in neither list.
Result<bool> TierWriter::ContinueSweep(Deadline deadline) {
  if (!sweep_quota_bytes_) {
    const auto records = link_.store().ListSecrets(deadline);
    if (!records) return Fail(records.error());
    if (!*records) return false;
    const auto owners = link_.store().ListOwners(deadline);
    if (!owners) return Fail(owners.error());
    std::map<OwnerTag, int64_t>& quota_bytes = sweep_quota_bytes_.emplace();
    for (const OwnerTag& owner : *owners) quota_bytes[owner] = 0;  // Its secret may be gone.
    const Keyring& keyring = link_.context().keyring;
    for (const auto& [name, record] : **records) {
      if (const std::optional<TenantSecret> secret = keyring.Open(name, record)) {
        quota_bytes[Owner::TagOf(secret->value)] = keyring.QuotaOf(name);
      }
    }
  }
  return link_.store().EnforceLimits(*sweep_quota_bytes_, deadline);
}

bool TierWriter::Check(const Status& status) {
  if (!status) {
    backoff_.Start(link_.context().now());
    link_.ReportError(status.error().message);
  }
  return status.has_value();
}

}  // namespace kvkeep
