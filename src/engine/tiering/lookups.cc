#include "engine/tiering/lookups.h"

#include <utility>

#include "cache/block_keys.h"
#include "engine/shared_constants.h"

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

void Lookups::NoteErasure(const Digest& tenant_name) {
  const std::scoped_lock lock(mutex_);
  erased_at_[tenant_name] = context_.now();
}

Instant Lookups::DueAt(const Lookup& lookup) const {
  return lookup.probe && !lookup.probe->done ? lookup.probe->started_at + timeout_ : Instant::min();
}

void Lookups::Finish(Lookup& lookup, Instant now) {
  lookup.owner = context_.keyring.Current(lookup.tenant_name);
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

std::optional<CacheScope> Lookups::ScopeOf(const Lookup& lookup,
                                           std::string_view cache_salt) const {
  const std::scoped_lock lock(mutex_);
  const auto erased = erased_at_.find(lookup.tenant_name);
  if (!enable_prefix_caching_ ||
      (erased != erased_at_.end() && lookup.received_at <= erased->second)) {
    return std::nullopt;
  }
  return CacheScope{RootKey(model_key_, lookup.owner->tenant_key(), cache_salt),
                    lookup.owner->cache_owner()};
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
