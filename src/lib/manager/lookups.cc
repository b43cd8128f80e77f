#include "lib/manager/lookups.h"

#include <fmt/format.h>

#include <utility>

#include "lib/cache/block_keys.h"
#include "lib/manager/shared_constants.h"

namespace kvkeep {

Lookups::Lookups(const ModelInfo& info, const EngineOptions& options, const TierContext& context,
                 const std::vector<SlowTier*>& tiers, const TierBackends& backends)
    : layout_(info.layout),
      model_key_(
          ModelKey(info.identity, ServedNumericsId(info, options), info.layout, info.kv_constants)),
      bounds_(info, options),
      enable_prefix_caching_(options.enable_prefix_caching),
      timeout_(options.tiers.timeout),
      context_(context) {
  for (SlowTier* tier : tiers) {
    if (!tier->is_local()) remote_ = tier;
  }
  if (remote_ != nullptr) queue_ = backends.make_queue(Lane::kLookups);
}

Lookup Lookups::Start(const Request& request, Recency recency) {
  const Instant now = context_.now();
  Lookup lookup{.received_at = request.received_at.value_or(now),
                .tenant_name = context_.keyring.NameOf(request.tenant)};
  if (remote_ == nullptr || !remote_->reader.usable()) return lookup;
  lookup.probe = std::make_shared<RemoteProbe>(now);
  queue_->Post([this, probe = lookup.probe, name = lookup.tenant_name, prompt = request.prompt,
                salt = request.cache_salt, schedule = bounds_.ScheduleOf(request.context_bound),
                deadline = now + timeout_, recency] {
    if (context_.now() < deadline) Ask(*probe, name, prompt, salt, schedule, deadline, recency);
  });
  return lookup;
}

void Lookups::NoteErasure(const std::optional<Digest>& tenant_name) {
  const std::scoped_lock lock(mutex_);
  (tenant_name ? erased_at_[*tenant_name] : all_erased_at_) = context_.now();
}

void Lookups::RecheckSecret(std::string_view tenant) {
  if (remote_ == nullptr) return;
  remote_->reader.RecheckSecret(context_.keyring.NameOf(tenant), context_.now() + timeout_);
}

Instant Lookups::DueAt(const Lookup& lookup) const {
  return lookup.probe && !lookup.probe->done ? lookup.probe->started_at + timeout_ : Instant::min();
}

void Lookups::Finish(Lookup& lookup, Instant now) {
  // In this order, or a lease that has just been renewed could vouch for the secret before it.
  lookup.unconfirmed_period =
      context_.keyring.UnconfirmedPeriod(lookup.tenant_name, lookup.received_at);
  lookup.owner = context_.keyring.Current(lookup.tenant_name);
  if (lookup.unconfirmed_period && now >= quiet_until_) {
    quiet_until_ = now + kSecretLease;
    context_.notify(fmt::format(
        "The remote cache cannot say whether a tenant has been erased. Until it can, nothing of "
        "that tenant's is reused for longer than {} seconds.",
        kSecretLease.count()));
  }
  lookup.patience = timeout_;
  const std::shared_ptr<RemoteProbe> probe = std::exchange(lookup.probe, nullptr);
  if (!probe) return;
  if (probe->done) {
    lookup.remote_keys = std::move(probe->keys);
    lookup.patience -= probe->took;
    return;
  }
  lookup.patience = Seconds(0);
  if (now >= probe->started_at + timeout_) remote_->link.ReportError("a look-up took too long");
}

void Lookups::Renew(const Lookup& lookup, std::span<const Digest> chain_keys) {
  if (remote_ == nullptr || !remote_->reader.usable()) return;
  queue_->Post([this, owner = lookup.owner, keys = GroupKeys(chain_keys, layout_),
                deadline = context_.now() + timeout_] {
    if (context_.now() < deadline) remote_->reader.Contains(*owner, keys, deadline);
  });
}

std::optional<CacheScope> Lookups::ScopeOf(const Lookup& lookup,
                                           std::string_view cache_salt) const {
  const std::scoped_lock lock(mutex_);
  const auto erased = erased_at_.find(lookup.tenant_name);
  if (!enable_prefix_caching_ || lookup.received_at <= all_erased_at_ ||
      (erased != erased_at_.end() && lookup.received_at <= erased->second)) {
    return std::nullopt;
  }
  Digest tenant_key = lookup.owner->tenant_key();
  if (lookup.unconfirmed_period) {
    tenant_key = Hasher().Add("key", tenant_key).Add("period", *lookup.unconfirmed_period).Finish();
  }
  return CacheScope{RootKey(model_key_, tenant_key, cache_salt), lookup.owner->cache_owner()};
}

void Lookups::Ask(RemoteProbe& probe, const Digest& tenant_name, std::span<const Token> prompt,
                  std::string_view cache_salt, const DropSchedule& schedule, Deadline deadline,
                  Recency recency) const {
  remote_->reader.RecheckSecret(tenant_name, deadline);
  const std::shared_ptr<const Owner> owner = context_.keyring.Current(tenant_name);
  std::vector<Digest> chain;
  ExtendChain(RootKey(model_key_, owner->tenant_key(), cache_salt), prompt, layout_.block_tokens(),
              chain, schedule);
  const std::vector<BlockKey> keys = GroupKeys(chain, layout_);
  const std::vector<bool> found = remote_->reader.Contains(*owner, keys, deadline, recency);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i]) probe.keys.insert(keys[i]);
  }
  probe.took = context_.now() - probe.started_at;
  probe.done = true;
  context_.wake();
}

}  // namespace kvkeep
