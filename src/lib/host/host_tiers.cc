// Opening, erasure and upkeep. The way of blocks in and out is in host_transfers.cc.
#include "lib/host/host_tiers.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <utility>

#include "kvkeep/layout.h"

namespace kvkeep {
namespace {

constexpr int64_t kMinBacklogBytes = int64_t{64} << 20;
constexpr int64_t kMaxRamBytes = int64_t{1} << 44;

Status CheckHostOptions(const StoreOptions& options) {
  const auto bad = [](const char* message) { return Fail(ErrorCode::kInvalidArgument, message); };
  const TierOptions& tiers = options.tiers;
  if (tiers.ram_bytes == 0 && tiers.disk_directory.empty() && tiers.remote_url.empty()) {
    return bad("a store needs a RAM, disk or remote cache");
  }
  if (tiers.ram_bytes != 0 &&
      (tiers.ram_bytes < kBlockAlignmentBytes || tiers.ram_bytes > kMaxRamBytes)) {
    return bad("a RAM cache must have from 4 KiB to 16 TiB");
  }
  if (tiers.disk_directory.empty() &&
      (tiers.disk_bytes != 0 || tiers.disk_write_bytes_per_second != 0)) {
    return bad("a disk cache's size and write rate need its folder");
  }
  if (options.cache_ttl.count() < 0 || options.cache_ttl > kMaxDuration) {
    return bad("cache_ttl must be from 0 to 10 years");
  }
  const auto negative = [](const auto& quota) { return quota.second < 0; };
  if (std::ranges::any_of(options.cache_quota_bytes, negative)) {
    return bad("a quota must not be negative");
  }
  return {};
}

// As in a container that keeps the cache's folder and not its home. Each start would make a new
// key, and miss. A key that the caller names is taken to be meant.
Status CheckDefaultKey(const TierOptions& options, const TierBackends& backends) {
  if (options.disk_directory.empty() || !options.key_file.empty()) return {};
  const Keyring keyring(backends.cache_key, {}, Keyring::Reach::kLocal, backends.now, {});
  const auto records = backends.stores.front().store->SecretsInMemory();
  const auto opens = [&](const auto& record) {
    return !!keyring.Open(record.first, record.second);
  };
  if (records.empty() || std::ranges::any_of(records, opens)) return {};
  return Fail(
      ErrorCode::kInvalidArgument,
      fmt::format("the cache in {} was written under another key than the one in {}, so all "
                  "of it would miss. Name a cache key file that outlasts restarts, or keep "
                  "that folder on a volume. To start afresh, empty the cache's folder",
                  options.disk_directory.native(),
                  backends.ledger_directory.parent_path().native()));
}

StoreTier* SharedTierOf(const std::vector<StoreTier*>& tiers) {
  return tiers.empty() || tiers.back()->is_local() ? nullptr : tiers.back();
}

}  // namespace

Result<std::unique_ptr<HostTiers>> HostTiers::Open(const StoreOptions& options, KeyUse key_use) {
  if (Status valid = CheckHostOptions(options); !valid) return Fail(valid.error());
  TierOptions stores = options.tiers;
  stores.ram_bytes = 0;
  stores.store_socket.clear();
  Result<TierBackends> backends = OpenBackends(stores, {options.cache_ttl}, {}, key_use);
  if (!backends) return Fail(backends.error());
  if (Status same = CheckDefaultKey(stores, *backends); !same) return Fail(same.error());
  // RAM alone needs no key that lasts, but its tokens need one that is secret.
  if (backends->cache_key == Digest()) backends->cache_key = RandomSecret();
  return Arena::Create(options.tiers.ram_bytes + kTransitBytes).map([&](auto arena) {
    return std::make_unique<HostTiers>(options, std::move(*backends), std::move(arena));
  });
}

HostTiers::HostTiers(const StoreOptions& options, TierBackends backends,
                     std::unique_ptr<Arena> arena)
    : timeout_(options.tiers.timeout),
      ttl_(options.cache_ttl),
      has_write_rate_(options.tiers.disk_write_bytes_per_second > 0),
      arena_(std::move(arena)),
      learned_(backends.state_directory, "store " + options.tiers.disk_directory.native(),
               *policy_),
      ram_(*arena_, options.tiers.ram_bytes, ttl_, *policy_),
      stats_{.tiers = std::vector<TierStats>(backends.stores.size() + 1)},
      secrets_(backends, {.quota_bytes = options.cache_quota_bytes,
                          .wake = [this] { Wake(); },
                          .notify = options.on_notice,
                          .on_retire =
                              [this](std::shared_ptr<const Owner> owner) {
                                const std::scoped_lock lock(mutex_);
                                retired_.push_back(std::move(owner));
                                upkeep_wanted_ = true;
                                progress_.notify_all();
                              },
                          .has_ttl = ttl_.count() > 0,
                          .has_numerics = false}),
      tiers_(OpenStoreTiers(backends)),
      full_queues_(tiers_.size()),
      owners_(context(), backends.cache_key, SharedTierOf(tiers_)),
      eraser_(context(), tiers_,
              std::vector<std::string>(ram_.capacity_bytes() > 0 ? 1 : 0, "ram")),
      upkeep_([this](const std::stop_token& stop) { DoUpkeep(stop); }) {}

HostTiers::~HostTiers() {
  upkeep_ = {};
  DropRetired();  // First, so that nothing which is erased is written out.
  eraser_.FinishAtExit();
  for (StoreTier* tier : tiers_) {
    tier->writer.LimitRate(0);
    tier->writer.Resume();
  }
  if (const Status flushed = Flush(); !flushed) context().notify(flushed.error().message);
  eraser_.ReportDue(Instant::max());
}

std::vector<StoreTier*> HostTiers::OpenStoreTiers(TierBackends& backends) {
  // Reads run on their callers' threads.
  backends.make_queue = [](Lane lane) {
    return lane == Lane::kWrites ? MakeThreadQueue(lane) : nullptr;
  };
  std::vector<StoreTier*> tiers;
  for (StoreBackend& backend : backends.stores) {
    // A backlog is mostly of blocks that RAM has anyway, so it can take a burst at RAM's speed.
    backend.staging_bytes = std::max(kMinBacklogBytes, ram_.capacity_bytes() / 4);
    backend.store->EvictBy(policy_);
    tiers.push_back(&owned_.emplace_back(backend, backends, context()));
    tiers.back()->writer.LimitRate(backend.write_bytes_per_second);
  }
  return tiers;
}

Result<std::optional<OwnerGrant>> HostTiers::Authorize(Credential credential, Deadline deadline) {
  auto grant = owners_.Authorize(credential, Soon(deadline));
  if (grant && !*grant) {
    const std::scoped_lock lock(stats_mutex_);
    ++stats_.refused_tokens;
  }
  return grant;
}

Result<OwnerToken> HostTiers::IssueToken(const std::string& owner, int64_t quota_bytes) {
  return owners_.IssueToken(owner, quota_bytes, Soon(Deadline::max()));
}

Status HostTiers::Flush() {
  const Deadline deadline = context().now() + kMaxFlushTime;
  std::vector<int64_t> added;
  added.reserve(tiers_.size());
  for (StoreTier* tier : tiers_) added.push_back(tier->link.staging().added());
  for (size_t i = 0; i < tiers_.size(); ++i) {
    TierLink& link = tiers_[i]->link;
    const auto left = [&] { return added[i] - link.staging().popped(); };
    if (std::unique_lock lock(mutex_);
        !progress_.wait_until(lock, deadline, [&] { return left() <= 0; })) {
      return Fail(ErrorCode::kUnavailable,
                  fmt::format("{} values could not be written to the {} cache within {} seconds",
                              left(), link.name(), kMaxFlushTime.count()));
    }
    if (Status flushed = link.store().Flush(); !flushed) return flushed;
  }
  return {};
}

ErasureReport HostTiers::EraseOwner(const std::optional<std::string>& owner) {
  // Epochs count milliseconds, and this one must be later than every write that was called before.
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  for (const auto& retired : eraser_.ReplaceSecrets(owner)) DeleteBlocksOf({&retired->tag(), 1});
  const auto report = std::make_shared<std::promise<ErasureReport>>();
  std::future<ErasureReport> reported = report->get_future();
  {
    const std::scoped_lock lock(eraser_mutex_);
    eraser_.Watch([report](const ErasureReport& done) { report->set_value(done); },
                  context().now());
  }
  {
    const std::scoped_lock lock(mutex_);
    upkeep_wanted_ = true;
    progress_.notify_all();
  }
  return reported.get();
}

void HostTiers::DeleteBlocksOf(std::span<const OwnerTag> tags) {
  for (const OwnerTag& tag : tags) {
    if (!owners_.Find(tag)) owners_.Forget(tag);
    ram_.RemoveOwner(tag);
    eraser_.DeleteFromStores(tag);
  }
}

bool HostTiers::ErasuresDone() {
  bool done = true;
  for (StoreTier* tier : tiers_) {
    if (tier->link.eraser().pending() == 0) continue;
    tier->writer.RequestUpkeep();  // Making an erasure durable takes several passes.
    done = false;
  }
  return done;
}

Status HostTiers::FinishErasures() {
  DropRetired();
  const std::scoped_lock lock(eraser_mutex_);
  return eraser_.Finish(kErasureWait);
}

HostStats HostTiers::stats() const {
  std::unique_lock lock(stats_mutex_);
  HostStats stats = stats_;
  lock.unlock();
  ram_.AddStats(stats.tiers.front());
  for (size_t i = 0; i < tiers_.size(); ++i) tiers_[i]->AddStats(stats.tiers[i + 1]);
  if (ram_.capacity_bytes() == 0) stats.tiers.erase(stats.tiers.begin());
  return stats;
}

// For a question to Valkey that somebody waits for.
Deadline HostTiers::Soon(Deadline deadline) const {
  return std::min(deadline, context().now() + timeout_);
}

void HostTiers::Wake() {
  const std::scoped_lock lock(mutex_);
  progress_.notify_all();
}

void HostTiers::DoUpkeep(const std::stop_token& stop) {
  for (Instant next_pass = Instant::min(); !stop.stop_requested();) {
    DropRetired();
    const Instant now = context().now();
    if (now >= next_pass) {
      next_pass = now + kUpkeepInterval;
      ram_.Expire();
      learned_.Poll(now);
      // Each store's pass reads the record of others' erasures, and RAM alone has no pass.
      if (tiers_.empty() && context().ledger != nullptr) std::ignore = context().ledger->Sync();
      for (StoreTier* tier : tiers_) tier->writer.RequestUpkeep();
    }
    Instant wake_at = next_pass;
    if (has_write_rate_) {
      tiers_.front()->writer.Resume();
      wake_at = std::min(wake_at, now + kBacklogInterval);
    }
    {
      const std::scoped_lock lock(eraser_mutex_);
      eraser_.ReportDue(now);
      wake_at = std::min(wake_at, eraser_.NextDeadline());
    }
    std::unique_lock lock(mutex_);
    progress_.wait_until(lock, stop, wake_at, [&] { return std::exchange(upkeep_wanted_, false); });
  }
}

// Those whose secrets another process has replaced.
void HostTiers::DropRetired() {
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<const Owner>> retired = std::exchange(retired_, {});
  lock.unlock();
  for (const auto& owner : retired) DeleteBlocksOf({&owner->tag(), 1});
}

}  // namespace kvkeep
