#include "tiers/tier_link.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace kvkeep {
namespace {

constexpr int64_t kStagingBytes = int64_t{32} << 20;
constexpr std::chrono::seconds kQuietTime{30};

}  // namespace

TierLink::TierLink(StoreBackend& backend, const TierContext& context)
    : name_(backend.name),
      location_(backend.location),
      reach_(backend.reach),
      store_(std::move(backend.store)),
      constants_(backend.constants),
      context_(context),
      staging_(kStagingBytes) {
  if (context_.ledger != nullptr)
    garbage_ = saved_garbage_ = context_.ledger->LoadGarbage(location_);
  if (reach_ != Keyring::Reach::kLocal) return;
  // Every tenant counts from the start, or one that never calls again would never be erased here.
  const std::map<Digest, std::string> records = store_->SecretsInMemory();
  const auto opened = std::ranges::count_if(records, [&](const auto& record) {
    return context_.keyring.Learn(record.first, record.second);
  });
  if (opened == 0 && store_->stats().bytes > 0) {
    context_.notify(fmt::format(
        "The {} cache was written with another cache key. Its blocks stay whole and are misses.",
        name_));
  }
}

void TierLink::ReportError(std::string_view message) {
  ++errors_;
  const Instant now = context_.now();
  {
    const std::scoped_lock lock(mutex_);
    if (now < quiet_until_) return;
    quiet_until_ = now + kQuietTime;
  }
  context_.notify(
      fmt::format("The {} cache has a fault, which costs only hits: {}", name_, message));
}

Status TierLink::SyncSecrets(std::span<const Digest> tenant_names, Deadline deadline) {
  Result<std::vector<std::string>> records = store_->GetSecrets(tenant_names, deadline);
  if (!records) return Fail(records.error());
  Status status;
  for (size_t i = 0; i < tenant_names.size(); ++i) {
    const auto displaced =
        context_.keyring.Sync(tenant_names[i], std::move((*records)[i]), *store_, reach_, deadline);
    if (!displaced) status = Fail(displaced.error());
    if (displaced && *displaced) AddGarbage(**displaced);
  }
  return status;
}

void TierLink::AddGarbage(const OwnerTag& tag) {
  const std::scoped_lock lock(mutex_);
  garbage_.insert(tag);
}

Status TierLink::EraseGarbage() {
  std::unique_lock lock(mutex_);
  std::set<OwnerTag> tags = std::exchange(garbage_, {});
  lock.unlock();
  SaveGarbage(tags);
  Status status;
  while (status && !tags.empty()) {
    status = store_->EraseOwner(*tags.begin(), context_.now() + kBackgroundTimeout);
    if (status) tags.erase(tags.begin());
  }
  SaveGarbage(tags);
  lock.lock();
  garbage_.merge(tags);
  return status;
}

void TierLink::SaveGarbage(const std::set<OwnerTag>& tags) {
  if (context_.ledger == nullptr || tags == std::exchange(saved_garbage_, tags)) return;
  if (const Status saved = context_.ledger->SaveGarbage(location_, tags); !saved) {
    ReportError(saved.error().message);
  }
}

}  // namespace kvkeep
