#include "lib/store/limit_sweep.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace kvkeep {
namespace {

constexpr Instant::duration kMinSweepInterval = std::chrono::minutes(1);
constexpr std::chrono::seconds kSweepRetryDelay{10};
constexpr int kPauseForEachSecondSpent = 100;

}  // namespace

void LimitSweep::Continue() {
  const TierContext& context = link_.context();
  const Instant start = context.now();
  if (start < due_at_ || (!context.has_ttl && !context.keyring.has_quotas())) return;
  const Result<bool> done = Advance(start + kBackgroundTimeout);
  const Instant end = context.now();
  spent_ += end - start;
  if (!done) {
    link_.ReportError("cannot apply the TTL and quotas to older blocks: " + done.error().message);
    due_at_ = end + kSweepRetryDelay;
  } else if (*done) {
    quota_bytes_.reset();
    due_at_ =
        end + std::max(kMinSweepInterval, kPauseForEachSecondSpent * std::exchange(spent_, {}));
  }
}

Result<bool> LimitSweep::Advance(Deadline deadline) {
  if (!quota_bytes_) {
    const auto records = link_.store().ListSecrets(deadline);
    if (!records) return Fail(records.error());
    if (!*records) return false;
    const auto owners = link_.store().ListOwners(deadline);
    if (!owners) return Fail(owners.error());
    quota_bytes_.emplace();
    for (const OwnerTag& owner : *owners) (*quota_bytes_)[owner] = 0;  // Its secret may be gone.
    const Keyring& keyring = link_.context().keyring;
    for (const auto& [name, record] : **records) {
      if (const std::optional<TenantSecret> secret = keyring.Open(name, record)) {
        (*quota_bytes_)[Owner::TagOf(secret->value)] = keyring.QuotaOf(name);
      }
    }
  }
  return link_.store().EnforceLimits(*quota_bytes_, deadline);
}

}  // namespace kvkeep
