#include "lib/manager/tiering.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

#include "lib/cache/block_keys.h"

namespace kvkeep {
namespace {

constexpr std::chrono::seconds kUpkeepInterval{2};
// How often a backlog is retried while a rate limit or a fault holds it back.
constexpr std::chrono::milliseconds kBacklogInterval{100};
constexpr std::chrono::seconds kMaxFlushTime{30};

std::vector<std::unique_ptr<SlowTier>> MakeTiers(TierBackends& backends, const TierContext& context,
                                                 const BlockPool& pool, const Pages& pages) {
  std::vector<std::unique_ptr<SlowTier>> tiers;
  tiers.reserve(backends.stores.size());
  for (StoreBackend& backend : backends.stores) {
    tiers.push_back(std::make_unique<SlowTier>(backend, backends, context, pool, pages));
  }
  return tiers;
}

Keyring::Reach WidestReach(const TierBackends& backends) {
  const bool shared =
      std::ranges::count(backends.stores, Keyring::Reach::kShared, &StoreBackend::reach) > 0;
  return shared ? Keyring::Reach::kShared : Keyring::Reach::kLocal;
}

std::vector<SlowTier*> Borrow(const std::vector<std::unique_ptr<SlowTier>>& tiers) {
  std::vector<SlowTier*> borrowed(tiers.size());
  std::ranges::transform(tiers, borrowed.begin(), [](const auto& tier) { return tier.get(); });
  return borrowed;
}

}  // namespace

Tiering::Tiering(const ModelInfo& info, const EngineOptions& options, TierBackends backends,
                 KvCache& cache, const Pages& pages, Hooks hooks)
    : timeout_(options.tiers.timeout),
      ttl_(options.cache_ttl),
      cache_(cache),
      pages_(pages),
      keyring_(backends.cache_key, options.cache_quota_bytes, WidestReach(backends), backends.now,
               std::move(hooks.on_retire)),
      ledger_(backends.ledger_directory.empty()
                  ? nullptr
                  : std::make_unique<ErasureLedger>(backends.ledger_directory, keyring_)),
      context_{keyring_,
               ledger_.get(),
               backends.now,
               std::move(hooks.wake),
               options.on_notice ? options.on_notice : [](std::string_view) {},
               ttl_.count() > 0},
      ram_(std::move(backends.ram)),
      tiers_(MakeTiers(backends, context_, cache.pool(), pages)),
      lookups_(info, options, context_, Borrow(tiers_), backends),
      restorer_({cache.pool(), pages, ram_.get(), ram_stats_, context_, timeout_ / 5.0},
                cache.layout(), Borrow(tiers_), std::bind_front(&Tiering::OnRestored, this)),
      erasures_(ram_ != nullptr, Borrow(tiers_)) {
  cache_.pool().set_listener([this](BlockId id, Departure why) { OnUnpublish(id, why); });
  for (BlockPool* pool : {&cache_.pool(), ram_ ? &ram_->pool() : nullptr}) {
    if (pool == nullptr) continue;
    pool->set_retention_limit(std::llround(options.max_retained_share * pool->capacity_bytes()));
  }
  for (const std::string& notice : backends.notices) context_.notify(notice);
  if (!ledger_ && !tiers_.empty()) {
    context_.notify("With no state folder, an erasure that a tier misses is lost at a restart.");
  }
}

Tiering::~Tiering() {
  if (const Status finished = gave_up_erasing_ ? Status() : FinishErasures({}); !finished) {
    context_.notify(finished.error().message);
  }
  const Instant give_up_at = context_.now() + kMaxFlushTime;
  for (const auto& tier : tiers_) {
    tier->write_behind.LiftRateLimit();
    do {
      tier->writer.Drain();
    } while (context_.now() < give_up_at && tier->write_behind.Pump(context_.now()));
    if (const int64_t left = tier->write_behind.size(); left > 0) {
      context_.notify(
          fmt::format("{} blocks could not be written to the {} cache.", left, tier->link.name()));
    }
  }
  erasures_.ReportDue(Instant::max());
  cache_.pool().set_listener(nullptr);
}

uint64_t Tiering::ErasureEpoch(std::string_view tenant) const {
  return keyring_.EpochOf(keyring_.NameOf(tenant));
}

void Tiering::Add(Job& job, Lookup lookup) {
  Client& client = clients_[job.id()] = {&job, std::move(lookup)};
  // A tier may have lost blocks that the pool still has, or been away when they were computed.
  OfferBlocks(client.lookup, job.sequence().chain_keys());
  Touch(client);
}

void Tiering::AddFork(const Job& parent, Job& fork) {
  clients_[fork.id()] = {&fork, clients_.at(parent.id()).lookup};
}

void Tiering::OnComputed(const Job& job, int32_t first_position) {
  const Sequence& sequence = job.sequence();
  if (sequence.chain_keys().empty()) return;
  const int32_t block_tokens = cache_.layout().block_tokens();
  const int32_t first = first_position / block_tokens;
  const int32_t end = sequence.num_computed_tokens() / block_tokens;
  Client& client = clients_.at(job.id());
  OfferBlocks(client.lookup, sequence.chain_keys().subspan(first, end - first), first);
  if (end - first > 1) Touch(client);
}

// A swap is mostly done before it starts, since full blocks are written behind.
void Tiering::OnPreempted(Job& job) {
  restorer_.Abandon(job);
  Lookup& lookup = clients_.at(job.id()).lookup;
  lookup.patience = timeout_;
  lookup.stuck_at_tokens.reset();
  lookup.swapped_out = true;
  OfferBlocks(lookup, job.sequence().chain_keys());
  if (const std::optional<Digest>& tail = job.sequence().tail_key())
    OfferBlocks(lookup, {&*tail, 1}, std::ssize(job.sequence().chain_keys()));
}

void Tiering::Remove(Job& job) {
  restorer_.Abandon(job);
  const Client client = std::move(clients_.extract(job.id()).mapped());
  Touch(client);
  // A prompt is written from its head, which would otherwise be the first to make room in a quota.
  if (client.lookup.owner->cache_owner().quota_bytes > 0) {
    lookups_.Renew(client.lookup, job.sequence().chain_keys());
  }
}

void Tiering::BeginStep(Instant now) {
  restorer_.FinishDue(now);
  const Instant cutoff = ttl_.count() > 0 ? now - ttl_ : Instant::min();
  cache_.pool().Trim(cutoff);
  pages_.Flush();
  if (ram_) ram_->Trim(now, cutoff);
  for (const auto& tier : tiers_) tier->write_behind.Pump(now);
  if (now >= next_upkeep_) {
    next_upkeep_ = now + kUpkeepInterval;
    for (const auto& tier : tiers_) tier->writer.RequestUpkeep();
  }
}

void Tiering::StartLoads(std::span<Job* const> running, Instant now) {
  if (!ram_ && tiers_.empty()) return;
  for (Job* job : running) {
    // A load is planned for a sequence's known tokens, and this one's are about to change.
    if (!job->is_choosing()) restorer_.Start(*job, clients_.at(job->id()).lookup, now);
  }
}

std::optional<Instant> Tiering::NextDeadline(Instant now) const {
  if (tiers_.empty() && ttl_.count() == 0 && cache_.pool().retained_bytes() == 0)
    return std::nullopt;
  Instant next = std::min({next_upkeep_, restorer_.NextDeadline(now).value_or(Instant::max()),
                           erasures_.NextDeadline()});
  for (const auto& tier : tiers_) {
    if (tier->write_behind.size() > 0) next = std::min(next, now + kBacklogInterval);
  }
  return next;
}

void Tiering::Retire(const Owner& owner) {
  for (auto& [id, client] : clients_) {
    if (client.lookup.owner.get() != &owner) continue;
    restorer_.Abandon(*client.job);
    client.job->LeaveScope();
  }
  cache_.pool().DropOwner(owner.cache_owner().id);
  pages_.Wipe();
  cache_.drop_memo().ForgetOwner(owner.cache_owner().id);
  if (ram_) ram_->pool().DropOwner(owner.cache_owner().id);
  for (const auto& tier : tiers_) {
    tier->link.eraser().AddRetired(owner.tag());
    tier->writer.RequestUpkeep();
  }
}

std::vector<std::shared_ptr<const Owner>> Tiering::ReplaceSecrets(
    const std::optional<std::string>& tenant) {
  const std::optional<Digest> named =
      tenant ? std::optional(keyring_.NameOf(*tenant)) : std::nullopt;
  lookups_.NoteErasure(named);  // First, or an earlier request could get the new secret.
  // The new secrets must outrank any that another process has recorded. A failure comes up again.
  if (ledger_) std::ignore = ledger_->Sync();
  Status saved;
  for (const auto& tier : tiers_) {
    if (named) break;
    if (tier->is_local()) {
      tier->link.eraser().AddEveryOwner();
    } else {
      saved = tier->link.eraser().AddUnknownTenants();
    }
  }
  std::vector<std::shared_ptr<const Owner>> retired;
  for (const Digest& name : named ? std::set{*named} : keyring_.KnownNames()) {
    retired.push_back(keyring_.Replace(name));
    // Now, and not only in Retire, so that it is pending even if no step follows.
    for (const auto& tier : tiers_) tier->link.eraser().AddRetired(retired.back()->tag());
  }
  if (ledger_) saved = ledger_->Sync().and_then([&] { return saved; });
  if (!saved) {
    context_.notify("An erasure that a tier misses may be lost at a restart: " +
                    saved.error().message);
  }
  return retired;
}

Status Tiering::FinishErasures(std::chrono::milliseconds patience) {
  const Instant start = std::chrono::steady_clock::now();
  Status status;
  for (const auto& tier : tiers_) {
    if (Status finished = FinishErasuresIn(*tier, start, patience); !finished) status = finished;
  }
  gave_up_erasing_ = !status;
  return status;
}

// By the real clock, since nothing moves a simulated one meanwhile.
Status Tiering::FinishErasuresIn(SlowTier& tier, Instant start,
                                 std::chrono::milliseconds patience) {
  while (tier.link.eraser().pending() > 0) {
    const int64_t ticket = tier.writer.RequestUpkeep();
    tier.writer.Drain();
    if (tier.link.eraser().pending() == 0) break;
    const bool failed = tier.writer.upkeep(ticket) == TierWriter::Upkeep::kFailed;
    if (std::chrono::steady_clock::now() - start >= (failed ? patience : kErasureWait)) {
      return Fail(ErrorCode::kUnavailable,
                  fmt::format("an erasure is not finished in the {} cache ({}). Erase again{}",
                              tier.link.name(), tier.writer.WhyNotDone(ticket),
                              ledger_ ? fmt::format(", or restart with {}, which records it",
                                                    ledger_->directory().string())
                                      : ""));
    }
    std::this_thread::sleep_for(kErasurePollInterval);
  }
  return {};
}

void Tiering::ResetMemory() {
  cache_.pool().DropAll();
  pages_.Wipe();
  cache_.drop_memo().ForgetAll();
  if (ram_) ram_->pool().DropAll();
}

std::vector<std::string> Tiering::Names() const {
  std::vector<std::string> names;
  names.reserve(2 + tiers_.size());
  names.emplace_back("pool");
  if (ram_) names.push_back(ram_stats_.name);
  for (const auto& tier : tiers_) names.push_back(tier->link.name());
  return names;
}

std::optional<size_t> Tiering::Peek(const BlockKey& key, const Lookup& lookup) const {
  if (cache_.pool().Find(key)) return 0;
  if (ram_ && ram_->pool().Find(key)) return 1;
  for (size_t i = 0; i < tiers_.size(); ++i) {
    const bool has = tiers_[i]->is_local()
                         ? tiers_[i]->HasLocally(*lookup.owner, key, Recency::kKeep)
                         : lookup.remote_keys.contains(key);
    if (has) return i + (ram_ ? 2 : 1);
  }
  return std::nullopt;
}

std::map<std::string, int32_t> Tiering::RestoredTokens(const Job& job) const {
  const int32_t block_tokens = cache_.layout().block_tokens();
  std::map<std::string, int32_t> tokens;
  for (const auto& [index, tier] : clients_.at(job.id()).lookup.restored_from) {
    const int32_t cached = job.CachedTokens(index * block_tokens, (index + 1) * block_tokens);
    if (cached > 0) tokens[std::string(tier)] += cached;
  }
  return tokens;
}

std::vector<TierStats> Tiering::stats() const {
  std::vector<TierStats> all;
  if (ram_) {
    TierStats& stats = all.emplace_back(ram_stats_);
    stats.capacity_bytes = ram_->pool().capacity_bytes();
    stats.stored_bytes = ram_->pool().cached_bytes();
    stats.written_bytes = ram_->written_bytes();
    stats.evicted_blocks = ram_->pool().evictions();
  }
  for (const auto& tier : tiers_) {
    TierStats& stats = all.emplace_back(tier->stats);
    // First, so that a block which is no longer pending is in the store's figures.
    stats.pending_blocks = tier->write_behind.size() + tier->link.staging().size();
    const StoreStats store = tier->link.store().stats();
    stats.stored_bytes = store.bytes;
    stats.written_bytes = store.written_bytes;
    stats.unwritten_blocks = tier->write_behind.lost_blocks() + tier->writer.lost_blocks();
    stats.evicted_blocks = store.evicted_blocks;
    stats.errors = tier->link.errors() + store.damaged_entries;
    stats.pending_erasures = tier->link.eraser().pending();
  }
  return all;
}

// Tells local tiers that a job's blocks are in use, though they may never be read, and that its
// head matters more than its tail. The remote tier hears that from the look-up.
void Tiering::Touch(const Client& client) {
  for (const auto& tier : tiers_) {
    if (!tier->is_local()) continue;
    tier->reader.Contains(*client.lookup.owner,
                          GroupKeys(client.job->sequence().chain_keys(), cache_.layout()),
                          Deadline::max());
  }
}

void Tiering::OnRestored(Lookup& lookup, const NeededBlock& block) {
  if (std::exchange(lookup.swapped_out, false)) ++swaps_;
  for (int32_t index = block.index - block.skipped_blocks; index <= block.index; ++index) {
    lookup.restored_from.emplace(index, block.tier ? block.tier->link.name() : ram_stats_.name);
  }
  Offer(lookup, block.key, block.index);
}

void Tiering::OnUnpublish(BlockId id, Departure why) {
  const bool evicted = LacksRoom(why);
  const BlockPool& pool = cache_.pool();
  if (evicted && ram_) {
    pages_.Read(pool.place(id),
                [&](std::span<const std::byte> page) { ram_->Put(pool, id, page); });
  }
  for (const auto& tier : tiers_) tier->write_behind.Remove(id, evicted);
}

// Queues a block of the pool for each tier that lacks it.
void Tiering::Offer(Lookup& lookup, const BlockKey& key, int32_t index) {
  const std::optional<BlockId> id = cache_.pool().Find(key);
  if (!id || lookup.unconfirmed_period) return;
  const Layout& layout = cache_.layout();
  const int64_t quota_bytes = lookup.owner->cache_owner().quota_bytes;
  for (const auto& tier : tiers_) {
    // A block past the quota would evict one before it, without which it is of no use.
    if (quota_bytes > 0 &&
        (index + 1) * (layout.RowBytes() + std::ssize(layout.groups()) * tier->block_header_bytes) >
            quota_bytes) {
      continue;
    }
    const bool lacks = tier->is_local() ? !tier->HasLocally(*lookup.owner, key)
                                        : lookup.remote_keys.insert(key).second;
    if (lacks) tier->write_behind.Add(*id, lookup.owner);
  }
}

void Tiering::OfferBlocks(Lookup& lookup, std::span<const Digest> chain_keys, int32_t index) {
  if (tiers_.empty()) return;
  for (const Digest& chain_key : chain_keys) {
    for (int32_t group = 0; group < std::ssize(cache_.layout().groups()); ++group) {
      Offer(lookup, GroupKey(chain_key, group), index);
    }
    ++index;
  }
}

}  // namespace kvkeep
