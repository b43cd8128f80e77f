#include "lib/manager/lookup.h"

#include <fmt/format.h>

#include <utility>

#include "lib/cache/block_keys.h"

namespace kvkeep {

Lookups::Lookups(const ModelInfo& info, const KvManagerOptions& options, const Tiers& tiers,
                 const TierBackends& backends)
    : layout_(info.layout),
      model_key_(
          ModelKey(info.identity, ServedNumericsId(info, options), info.layout, info.kv_constants)),
      enable_prefix_caching_(options.enable_prefix_caching),
      timeout_(tiers.timeout()),
      context_(tiers.context()) {
  for (SlowTier* tier : tiers.slow()) {
    if (!tier->is_local()) remote_ = tier;
  }
  if (remote_ != nullptr) queue_ = backends.make_queue(Lane::kLookups);
}

Lookup Lookups::Start(PrefixQuery query, Recency recency) {
  const Instant now = context_.now();
  Lookup lookup{.received_at = query.received_at.value_or(now),
                .tenant_name = context_.keyring.NameOf(query.tenant)};
  lookup.query = std::move(query);
  if (remote_ == nullptr || !remote_->reader.usable()) return lookup;
  lookup.probe = std::make_shared<Lookup::RemoteProbe>();
  lookup.probe->deadline = now + timeout_;
  queue_->Post([this, lookup, recency] { Probe(lookup, recency); });
  return lookup;
}

void Lookups::RecheckSecret(std::string_view tenant) {
  if (remote_ == nullptr) return;
  const Digest name = context_.keyring.NameOf(tenant);
  remote_->reader.RecheckSecrets({&name, 1}, context_.now() + timeout_);
}

TierState Lookups::Finish(Lookup& lookup, Instant now) {
  TierState state{.wait_budget = timeout_};
  // In this order, or a lease that has just been renewed could vouch for the secret before it.
  state.unconfirmed_period =
      context_.keyring.UnconfirmedPeriod(lookup.tenant_name, lookup.received_at);
  state.owner = context_.keyring.Current(lookup.tenant_name);
  if (state.unconfirmed_period && now >= quiet_until_) {
    quiet_until_ = now + kSecretLease;
    context_.notify(fmt::format(
        "The {} cache cannot say whether a tenant has been erased. Until it can, nothing of "
        "that tenant's is reused for longer than {} seconds.",
        remote_->link.name(), kSecretLease.count()));
  }
  // The probe and the loads after it share one timeout.
  if (lookup.probe && lookup.probe->done) {
    state.remote_keys = std::move(lookup.probe->keys);
    state.wait_budget = lookup.probe->time_left;
  } else if (lookup.probe) {
    state.wait_budget = Seconds(0);
    if (now >= lookup.probe->deadline) remote_->link.ReportError("a look-up took too long");
  }
  return state;
}

std::optional<CacheScope> Lookups::ScopeOf(const TierState& state,
                                           std::string_view cache_salt) const {
  if (!enable_prefix_caching_) return std::nullopt;
  Digest tenant_key = state.owner->tenant_key();
  if (state.unconfirmed_period) {
    tenant_key = Hasher().Add("key", tenant_key).Add("period", *state.unconfirmed_period).Finish();
  }
  return CacheScope{RootKey(model_key_, tenant_key, cache_salt), state.owner->cache_owner()};
}

void Lookups::Renew(const SequenceGroup& group) {
  if (remote_ == nullptr || !remote_->reader.usable()) return;
  // A prompt is written from its head, which would otherwise be the first to make room in a quota.
  const bool has_quota = group.tier_state().owner->cache_owner().quota_bytes > 0;
  if (!has_quota && !remote_->link.store().follows_requests()) return;
  queue_->Post([this, owner = group.tier_state().owner, keys = group.sequence().BlockKeys(),
                deadline = context_.now() + timeout_] {
    if (context_.now() < deadline) remote_->reader.Renew(*owner, keys, deadline);
  });
}

// On an I/O thread. The secret comes first, since another server may have erased the tenant.
void Lookups::Probe(const Lookup& lookup, Recency recency) const {
  Lookup::RemoteProbe& probe = *lookup.probe;
  if (context_.now() >= probe.deadline) return;
  remote_->reader.RecheckSecrets({&lookup.tenant_name, 1}, probe.deadline);
  const std::shared_ptr<const Owner> owner = context_.keyring.Current(lookup.tenant_name);
  const PrefixQuery& query = lookup.query;
  std::vector<Digest> chain;
  ExtendChain(RootKey(model_key_, owner->tenant_key(), query.cache_salt), query.tokens,
              layout_.block_tokens(), chain, query.schedule);
  const std::vector<BlockKey> keys = GroupKeys(chain, layout_);
  const std::vector<bool> found = remote_->reader.Contains(*owner, keys, probe.deadline, recency);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (found[i]) probe.keys.insert(keys[i]);
  }
  probe.time_left = probe.deadline - context_.now();
  probe.done = true;
  context_.wake();
}

}  // namespace kvkeep
