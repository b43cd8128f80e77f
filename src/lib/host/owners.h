// Who may have blocks in a host's tiers: turns an owner's name or token into its current secret,
// and remembers which tags those secrets give. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/store/sealed_tiers.h"
#include "lib/store/store_tier.h"

namespace kvkeep {

class Owners {
 public:
  struct Current {
    std::shared_ptr<const Owner> owner;  // Null for the KV constants of engines.
    int64_t quota_bytes = 0;             // The latest that it was seen with.
  };

  // Borrows the context, and `shared`, which is the tier that other hosts use too, or null.
  Owners(const TierContext& context, const Digest& cache_key, StoreTier* shared);

  // As in SealedTiers. They fail while the shared tier cannot say whether the owner is erased.
  Result<std::optional<OwnerGrant>> Authorize(Credential credential, Deadline deadline);
  Result<OwnerToken> IssueToken(std::string_view owner, int64_t quota_bytes, Deadline deadline);

  // As in BlockStore, for an engine that has the same cache key.
  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names, Deadline deadline);
  std::map<Digest, std::string> ListSecrets() const;
  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired);

  // Nothing unless the tag is of a current secret that has been handed out. A positive
  // `quota_bytes` is the caller's own for it, of which the lower holds from now on.
  std::optional<Current> Find(const OwnerTag& tag, int64_t quota_bytes = 0);
  void Forget(const OwnerTag& tag);

 private:
  Status Confirm(std::span<const Digest> names, Deadline deadline);
  TenantSecret HandOut(const Digest& name, std::optional<int64_t> quota_bytes);

  const TierContext& context_;
  Keyring& keyring_;
  const Digest token_key_;
  const OwnerTag constants_tag_;
  StoreTier* const shared_;
  std::mutex swap_mutex_;
  std::mutex mutex_;
  std::map<OwnerTag, Current> current_;  // With callers' quotas only, since ours may change.
};

}  // namespace kvkeep
