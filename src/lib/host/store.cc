#include "lib/host/store.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <utility>

#include "lib/host/host_tiers.h"
#include "lib/host/operation.h"
#include "lib/host/value_cipher.h"
#include "lib/store/fetch_slots.h"
#include "lib/store/socket/client.h"

namespace kvkeep {
namespace {

using State = StoreOperation::State;
using Outcomes = std::vector<StoreOutcome>;

// Large enough to keep a disk busy, and small enough that the threads share a prompt.
constexpr size_t kBatchBytes = size_t{4} << 20;
constexpr size_t kBatchKeys = 256;
constexpr size_t kLookupBatchKeys = 16384;
constexpr int kLookupThreads = 4;  // They wait only for Valkey, or a daemon.
constexpr size_t kMaxScopeBytes = size_t{64} << 10;
constexpr std::chrono::seconds kNoticeInterval{30};

tl::unexpected<Error> BadArgument(std::string message, std::string field) {
  return Fail(ErrorCode::kInvalidArgument, std::move(message), std::move(field));
}

Status CheckOwner(std::string_view owner) {
  if (owner.size() <= kMaxScopeBytes) return {};
  return BadArgument(fmt::format("an owner has at most {} bytes", kMaxScopeBytes), "owner");
}

Status CheckKeys(const StoreScope& scope, std::span<const std::string> keys) {
  if (keys.size() > kMaxStoreBatchKeys) {
    return BadArgument(fmt::format("a call takes at most {} keys", kMaxStoreBatchKeys), "keys");
  }
  for (const std::string& key : keys) {
    if (key.size() <= kMaxStoreKeyBytes) continue;
    return BadArgument(
        fmt::format("a key has at most {} bytes, not {}", kMaxStoreKeyBytes, key.size()), "keys");
  }
  return CheckOwner(scope.owner);
}

Status CheckTransfer(const StoreScope& scope, std::span<const std::string> keys,
                     std::span<const std::span<std::byte>> buffers) {
  if (Status valid = CheckKeys(scope, keys); !valid) return valid;
  if (buffers.size() != keys.size()) {
    return BadArgument(fmt::format("there are {} keys and {} buffers", keys.size(), buffers.size()),
                       "buffers");
  }
  for (const std::span<std::byte> buffer : buffers) {
    if (!buffer.empty() && buffer.size() <= kMaxStoreValueBytes) continue;
    return BadArgument(fmt::format("a value has from 1 byte to {} MiB, not {} bytes",
                                   kMaxStoreValueBytes >> 20, buffer.size()),
                       "buffers");
  }
  return {};
}

// Large values that the tiers have no room for at once would spend their deadlines waiting in line.
size_t ThreadsToRead(std::span<const std::span<std::byte>> buffers) {
  size_t threads = std::min<size_t>(kStoreReadThreads, buffers.size());
  for (const auto buffer : buffers) threads = std::min(threads, kTransitBytes / buffer.size());
  return threads;
}

std::vector<BlockName> NamesOf(const ValueCipher& cipher, const State& state, State::Batch batch) {
  std::vector<BlockName> names;
  names.reserve(batch.size());
  for (const std::string& key : state.keys().subspan(batch.begin, batch.size())) {
    names.push_back(cipher.NameOf(key));
  }
  return names;
}

// One kind of call, and its threads.
struct CallLane {
  explicit CallLane(int threads) : queue(MakeThreadPool(threads)) {}

  StoreStats::Counts counts() const {
    StoreStats::Counts counts{};
    std::ranges::copy(kind->outcomes, counts.begin());
    return counts;
  }

  const std::shared_ptr<OperationKind> kind = std::make_shared<OperationKind>();
  Backoff backoff;  // After a stall, so that the calls behind it do not each wait in turn.
  const std::unique_ptr<TaskQueue> queue;
};

class ThreadedStore final : public Store {
 public:
  ThreadedStore(std::unique_ptr<SealedTiers> tiers, const StoreOptions& options)
      : tiers_(std::move(tiers)), timeout_(options.tiers.timeout), notify_(options.on_notice) {}

  ~ThreadedStore() override {
    closing_ = true;
    for (CallLane* lane : {&lookups_, &reads_, &writes_, &renewals_}) lane->queue->Drain();
  }

  Result<StoreOperation> LookUp(const StoreScope& scope, std::vector<std::string> keys) override {
    if (Status valid = CheckKeys(scope, keys); !valid) return Fail(valid.error());
    const auto state = MakeState(lookups_, scope, std::move(keys), {});
    lookups_.queue->Post([this, state] {
      while (RunBatch(lookups_, *state, kLookupBatchKeys, &ThreadedStore::LookUpBatch)) {
      }
    });
    return StoreOperation(state);
  }

  Result<StoreOperation> Read(const StoreScope& scope, std::vector<std::string> keys,
                              std::vector<std::span<std::byte>> buffers) override {
    if (Status valid = CheckTransfer(scope, keys, buffers); !valid) return Fail(valid.error());
    const size_t threads = ThreadsToRead(buffers);
    const auto state = MakeState(reads_, scope, std::move(keys), std::move(buffers));
    for (size_t i = 0; i < threads; ++i) PostRead(state);
    return StoreOperation(state);
  }

  // Writes run one after another, so a prompt's start is queued first, and lies beside the rest.
  Result<StoreOperation> Write(const StoreScope& scope, std::vector<std::string> keys,
                               std::vector<std::span<const std::byte>> values) override {
    std::vector<std::span<std::byte>> buffers;
    buffers.reserve(values.size());
    for (const auto value : values) {
      buffers.emplace_back(const_cast<std::byte*>(value.data()), value.size());
    }
    if (Status valid = CheckTransfer(scope, keys, buffers); !valid) return Fail(valid.error());
    const auto state = MakeState(writes_, scope, std::move(keys), std::move(buffers));
    writes_.queue->Post([this, state, called_at = WallNow()] {
      write_ = {.called_at = called_at};
      while (RunBatch(writes_, *state, kBatchKeys, &ThreadedStore::WriteBatch)) {
      }
    });
    return StoreOperation(state);
  }

  Result<StoreOperation> Renew(const StoreScope& scope, std::vector<std::string> keys) override {
    if (Status valid = CheckKeys(scope, keys); !valid) return Fail(valid.error());
    const auto state = MakeState(renewals_, scope, std::move(keys), {});
    renewals_.queue->Post([this, state] {
      RunBatch(renewals_, *state, kMaxStoreBatchKeys, &ThreadedStore::RenewBatch);
    });
    return StoreOperation(state);
  }

  StoreStats stats() const override {
    return {lookups_.counts(), reads_.counts(), writes_.counts(), reads_.kind->bytes,
            writes_.kind->bytes};
  }

  Status Flush() override {
    const auto reached = std::make_shared<std::promise<void>>();
    std::future<void> earlier_writes = reached->get_future();
    writes_.queue->Post([reached] { reached->set_value(); });
    earlier_writes.wait();
    return tiers_->Flush();
  }

  Result<ErasureReport> Erase(const std::string& owner) override {
    return CheckOwner(owner).and_then([&] { return tiers_->Erase(owner); });
  }

  Result<OwnerToken> IssueToken(const std::string& owner, int64_t quota_bytes) override {
    if (quota_bytes < 0) return BadArgument("a quota must not be negative", "quota_bytes");
    return CheckOwner(owner).and_then([&] { return tiers_->IssueToken(owner, quota_bytes); });
  }

  Result<std::vector<TierStats>> GetTierStats() override { return tiers_->GetTierStats(); }

 private:
  // One batch, on its way to the tiers.
  struct Job {
    State& state;
    State::Batch batch;
    const OwnerGrant& grant;
    const ValueCipher& cipher;
    std::span<const BlockName> names;
    Deadline deadline;
    Outcomes& outcomes;  // Each is kUnavailable until it is known.
  };
  using Step = Status (ThreadedStore::*)(const Job&);

  static std::shared_ptr<State> MakeState(CallLane& lane, const StoreScope& scope,
                                          std::vector<std::string> keys,
                                          std::vector<std::span<std::byte>> buffers) {
    return std::make_shared<State>(lane.kind, scope, std::move(keys), std::move(buffers));
  }

  // A task reads one batch and goes to the back of the queue, which makes calls share the threads.
  void PostRead(const std::shared_ptr<State>& state) {
    reads_.queue->Post([this, state] {
      if (RunBatch(reads_, *state, kBatchKeys, &ThreadedStore::ReadBatch)) PostRead(state);
    });
  }

  // False if there was none left.
  bool RunBatch(CallLane& lane, State& state, size_t max_keys, Step step) {
    if (closing_) state.End(StoreOutcome::kCancelled);
    const State::Batch batch = state.TakeBatch(max_keys, kBatchBytes);
    if (batch.size() == 0) return false;
    const Instant start = std::chrono::steady_clock::now();
    Outcomes outcomes(batch.size(), StoreOutcome::kUnavailable);
    if (!lane.backoff.active(start)) {
      const Deadline deadline =
          start + timeout_ +
          (batch.bytes > 0 ? TransferTimeout(batch.bytes) : std::chrono::seconds(0));
      state.Promise(deadline);
      const Status status = Attempt(state, batch, deadline, step, outcomes);
      const Instant end = std::chrono::steady_clock::now();
      // A daemon that has no room says so a little before the deadline.
      if (end - start >= (deadline - start) / 2 &&
          std::ranges::count(outcomes, StoreOutcome::kUnavailable) > 0) {
        lane.backoff.Start(end);
      }
      if (!status) Report(status.error(), end);
    }
    if (state.Settle(batch, outcomes) && batch.bytes > 0) RenewMoved(lane, state);
    return true;
  }

  // Batches go head first, so without this a prompt's head would be its first part to be evicted.
  void RenewMoved(CallLane& lane, State& state) {
    const Instant now = std::chrono::steady_clock::now();
    const auto outcomes = state.outcomes();
    if (lane.backoff.active(now) || outcomes.front() != StoreOutcome::kOk ||
        (&lane == &writes_ && outcomes.size() == 1)) {
      return;
    }
    const auto end =
        std::ranges::find_if(outcomes, [](auto one) { return one != StoreOutcome::kOk; });
    const State::Batch prefix{0, static_cast<size_t>(end - outcomes.begin())};
    Outcomes unused;
    state.Promise(now + timeout_);
    std::ignore = Attempt(state, prefix, now + timeout_, &ThreadedStore::RenewBatch, unused);
  }

  // The secret is asked for each time, so that an erasure counts from the next batch on.
  Status Attempt(State& state, State::Batch batch, Deadline deadline, Step step,
                 Outcomes& outcomes) {
    const StoreScope& scope = state.scope();
    const std::string_view text = scope.token ? *scope.token : scope.owner;
    const auto grant =
        tiers_->Authorize({scope.token.has_value(), text.substr(0, kMaxScopeBytes)}, deadline);
    if (!grant) return Fail(grant.error());
    if (!*grant) {
      std::ranges::fill(outcomes, StoreOutcome::kRefused);
      return {};
    }
    const ValueCipher cipher((*grant)->secret, scope.name_space);
    const std::vector<BlockName> names = NamesOf(cipher, state, batch);
    return (this->*step)({state, batch, **grant, cipher, names, deadline, outcomes});
  }

  Status LookUpBatch(const Job& job) {
    return tiers_->Contains(job.names, Recency::kRenew, job.deadline).map([&](const auto& present) {
      for (size_t i = 0; i < present.size(); ++i) {
        job.outcomes[i] = present[i] ? StoreOutcome::kOk : StoreOutcome::kAbsent;
      }
    });
  }

  Status RenewBatch(const Job& job) {
    return tiers_->Renew(job.names, job.deadline).map([&] {
      std::ranges::fill(job.outcomes, StoreOutcome::kOk);
    });
  }

  // Eviction would otherwise judge each batch of a write as a short prompt of its own.
  Status LinkBatches(const Job& job) {
    const size_t keys = job.state.keys().size();
    if (job.batch.size() == keys || job.batch.end <= write_.linked_keys) return {};
    const size_t begin = std::max<size_t>(write_.linked_keys, 1) - 1;
    write_.linked_keys = std::min(begin + kLookupBatchKeys, keys);
    return tiers_->Renew(NamesOf(job.cipher, job.state, {begin, write_.linked_keys}), job.deadline);
  }

  Status ReadBatch(const Job& job) {
    FetchSlots::Slot slot = fetch_slots_.Acquire(job.deadline);
    if (!slot) return Fail(ErrorCode::kUnavailable, "the reads before it have not ended");
    Status status = tiers_->Read(job.names, job.deadline, [&](size_t i, const StoredBlock& block) {
      slot.reset();
      job.state.Use(job.batch.begin + i, [&](std::span<std::byte> buffer) {
        job.outcomes[i] = job.cipher.OpenValue(job.names[i], block, buffer);
      });
    });
    slot.reset();
    if (!status) {
      // A daemon that has given up on us may have put something else where a value was.
      std::ranges::replace(job.outcomes, StoreOutcome::kDamaged, StoreOutcome::kUnavailable);
      return status;
    }
    std::ranges::replace(job.outcomes, StoreOutcome::kUnavailable, StoreOutcome::kAbsent);
    // A tier writes only what it lacks, so a damaged value would otherwise stay a miss for good.
    for (size_t i = 0; i < job.names.size() && status; ++i) {
      if (job.outcomes[i] == StoreOutcome::kDamaged)
        status = tiers_->Remove(job.names[i], job.deadline);
    }
    return status;
  }

  Status WriteBatch(const Job& job) {
    // A write that was called before an erasure must leave nothing behind after it, even if it was
    // still queued. An epoch is its erasure's time, by a clock that may be another host's.
    const WallTime now = WallNow();
    const WallTime erased_at{std::chrono::milliseconds(job.grant.epoch)};
    if (!write_.epoch) {
      write_.epoch = job.grant.epoch;
      write_.erased_in_queue = write_.called_at < erased_at && erased_at <= now;
    }
    const bool erased = write_.erased_in_queue || write_.epoch != job.grant.epoch;
    std::vector<NewBlock> blocks;
    for (size_t i = 0; i < job.names.size(); ++i) {
      const int64_t bytes = PayloadBytes(job.state.bytes_of(job.batch.begin + i));
      write_.bytes += bytes;
      // A value past the quota would evict one before it, without which it is of no use.
      if (erased || (job.grant.quota_bytes > 0 && write_.bytes > job.grant.quota_bytes)) {
        job.outcomes[i] = StoreOutcome::kRefused;
      } else {
        blocks.push_back({job.names[i], now, bytes});
      }
    }
    if (blocks.empty()) return {};
    if (Status linked = LinkBatches(job); !linked) return linked;
    const auto seal = [&](size_t i, std::span<std::byte> payload) {
      std::optional<Seal> sealed;
      job.state.Use(job.batch.begin + i, [&](std::span<std::byte> value) {
        sealed = job.cipher.SealValue(job.names[i], now, value, payload);
      });
      return sealed;
    };
    return tiers_->Write(blocks, job.grant.quota_bytes, job.deadline, seal)
        .map([&](const Outcomes& outcomes) { std::ranges::copy(outcomes, job.outcomes.begin()); });
  }

  void Report(const Error& error, Instant now) {
    Instant quiet_until = quiet_until_;
    if (notify_ && now >= quiet_until &&
        quiet_until_.compare_exchange_strong(quiet_until, now + kNoticeInterval)) {
      notify_("Values are misses for now, which fails no request: " + error.message);
    }
  }

  const std::unique_ptr<SealedTiers> tiers_;
  const std::chrono::milliseconds timeout_;
  const std::function<void(std::string_view)> notify_;
  std::atomic<Instant> quiet_until_ = Instant::min();
  std::atomic<bool> closing_ = false;
  FetchSlots fetch_slots_{kStoreReadThreads / 2};
  // The write under way, for its thread alone.
  struct {
    WallTime called_at;
    std::optional<int64_t> epoch;  // At its first batch.
    bool erased_in_queue = false;
    int64_t bytes = 0;
    size_t linked_keys = 0;
  } write_;
  CallLane lookups_{kLookupThreads};  // These come last, so that their tasks end first.
  CallLane reads_{kStoreReadThreads};
  CallLane writes_{1};
  CallLane renewals_{1};
};

Result<std::unique_ptr<SealedTiers>> ConnectToDaemon(const StoreOptions& options) {
  const TierOptions& tiers = options.tiers;
  if (tiers.ram_bytes != 0 || !tiers.disk_directory.empty() || tiers.disk_bytes != 0 ||
      tiers.disk_write_bytes_per_second != 0 || !tiers.remote_url.empty() ||
      !tiers.key_file.empty() || !tiers.state_directory.empty() || options.cache_ttl.count() != 0 ||
      !options.cache_quota_bytes.empty()) {
    return BadArgument(
        "with a store's socket, the tiers, their key, the TTL and the quotas are the daemon's: "
        "give them to `kvkeep store`",
        "store_socket");
  }
  std::error_code ignored;  // Connecting reports it.
  auto client = std::make_unique<ipc::Client>(
      std::filesystem::absolute(tiers.store_socket, ignored), tiers.timeout);
  return client->CheckDaemon().map([&] { return std::unique_ptr<SealedTiers>(std::move(client)); });
}

}  // namespace

std::unique_ptr<Store> MakeStore(std::unique_ptr<SealedTiers> tiers, const StoreOptions& options) {
  return std::make_unique<ThreadedStore>(std::move(tiers), options);
}

Result<std::unique_ptr<Store>> Store::Open(const StoreOptions& options) {
  if (options.tiers.timeout.count() <= 0 || options.tiers.timeout > kMaxDuration) {
    return BadArgument("the timeout must be positive, and at most 10 years", "timeout");
  }
  const auto make = [&](auto tiers) { return MakeStore(std::move(tiers), options); };
  if (!options.tiers.store_socket.empty()) return ConnectToDaemon(options).map(make);
  return HostTiers::Open(options, KeyUse::kForStores).map(make);
}

}  // namespace kvkeep
