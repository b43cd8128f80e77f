#include "tools/gate/store_link.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "lib/store/cipher.h"

namespace kvkeep {
namespace {

constexpr std::chrono::seconds kStartPatience{5};
constexpr std::chrono::milliseconds kStoreProbeInterval{250};
constexpr int64_t kMaxWaitingErasures = 64;

}  // namespace

StoreLink::StoreLink(std::unique_ptr<Store> store, const Tenants& tenants)
    : store_(std::move(store)),
      waiting_erasures_(kMaxWaitingErasures, /*has_several_tenants=*/false) {
  for (const Tenant& tenant : tenants.all()) unknown_.push_back(&OwnerOf(tenant));
  refresher_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kStartPatience, [this] { return is_failing_ || unknown_.empty(); });
}

TenantScope StoreLink::ScopeOf(const Tenant& tenant, const Digest& key) {
  std::unique_lock lock(mutex_);
  Owner& owner = OwnerOf(tenant);
  const uint64_t question = ++owner.asked;
  if (!std::exchange(owner.is_queued, true)) wanted_.push_back(&owner);
  changed_.notify_all();
  const Instant deadline = asking_since_.value_or(std::chrono::steady_clock::now()) + kPatience;
  changed_.wait_until(lock, deadline, [&] { return is_failing_ || owner.answered >= question; });

  TenantScope scope{.key = key, .tenant = tenant.name, .is_epoch_known = owner.token.has_value()};
  scope.token = owner.token ? owner.token->text : "";
  if (!owner.token) {
    scope.epoch = owner.random_epoch;
  } else if (owner.token->epoch < owner.least_epoch) {
    scope.epoch = fmt::format("{} {}", owner.random_epoch, owner.token->epoch);
  } else if (owner.token->epoch > 0) {
    scope.epoch = fmt::to_string(owner.token->epoch);
  } else {
    scope.interim_epoch = owner.random_epoch;
  }
  return scope;
}

Status StoreLink::Erase(const std::string& tenant,
                        std::function<void(const Result<ErasureReport>&)> done) {
  if (!waiting_erasures_.Take(tenant, 1)) {
    waiting_erasures_.Release(tenant, 1);
    return Fail(ErrorCode::kOverloaded, "Too many erasures are waiting. Try again later.");
  }
  eraser_->Post([this, tenant, done = std::move(done)] {
    const Result<ErasureReport> report = EraseNow(tenant);
    waiting_erasures_.Release(tenant, 1);
    done(report);
  });
  return {};
}

bool StoreLink::is_reachable() const {
  const std::scoped_lock lock(mutex_);
  return !is_failing_;
}

// It asks even when no request does, so that the metric is true and a return is noticed.
void StoreLink::Run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    Owner& owner = NextToRefresh();
    asking_since_ = std::chrono::steady_clock::now();
    Refresh(owner, lock);
    asking_since_.reset();
    while (!unknown_.empty() && unknown_.front()->token) unknown_.pop_front();
    changed_.wait_for(lock, stop, kStoreProbeInterval,
                      [this] { return !is_failing_ && !(wanted_.empty() && unknown_.empty()); });
  }
}

// A tenant may be new, or have a new quota, since its file was read again.
StoreLink::Owner& StoreLink::OwnerOf(const Tenant& tenant) {
  const auto [entry, is_new] = owners_.try_emplace(tenant.name);
  if (is_new) entry->second = {.name = tenant.name, .random_epoch = ToHex(RandomSecret())};
  entry->second.quota_bytes = tenant.cache_quota_bytes;
  waiting_erasures_.set_has_several_tenants(owners_.size() > 1);
  return entry->second;
}

StoreLink::Owner& StoreLink::NextToRefresh() {
  if (wanted_.empty()) return unknown_.empty() ? owners_.begin()->second : *unknown_.front();
  Owner& owner = *wanted_.front();
  wanted_.pop_front();
  owner.is_queued = false;
  return owner;
}

void StoreLink::Refresh(Owner& owner, std::unique_lock<std::mutex>& lock) {
  const uint64_t question = owner.asked;
  const int64_t least_epoch = owner.least_epoch;
  const int64_t quota_bytes = owner.quota_bytes;
  lock.unlock();
  Result<OwnerToken> token = store_->IssueToken(owner.name, quota_bytes);
  lock.lock();
  if (!token && !is_failing_) {
    spdlog::warn("The store does not answer, and requests go on: {}", token.error().message);
  }
  if (token && is_failing_) spdlog::info("The store answers now");
  is_failing_ = !token;
  // An answer that an erasure has overtaken is out of date.
  if (token && owner.least_epoch == least_epoch) {
    owner.least_epoch = std::max(least_epoch, token->epoch);
    owner.token = std::move(*token);
  }
  owner.answered = std::max(owner.answered, question);
  changed_.notify_all();
}

Result<ErasureReport> StoreLink::EraseNow(const std::string& tenant) {
  std::unique_lock lock(mutex_);
  const auto found = owners_.find(tenant);
  Owner* known = found == owners_.end() ? nullptr : &found->second;
  const int64_t erased_epoch = known != nullptr ? known->least_epoch : 0;
  lock.unlock();
  Result<ErasureReport> report = store_->Erase(tenant);
  if (!report || known == nullptr) return report;  // One that has never been here has no salt here.
  Owner& owner = *known;
  lock.lock();
  owner.token.reset();
  owner.least_epoch = std::max(owner.least_epoch, erased_epoch + 1);
  owner.random_epoch = ToHex(RandomSecret());
  Refresh(owner, lock);
  return report;
}

}  // namespace kvkeep
