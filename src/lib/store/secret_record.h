// A tenant's secret as stores keep it: encrypted under the cache key, and bound to the tenant.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "lib/base/digest.h"

namespace kvkeep {

struct TenantSecret {
  // Of two secrets the higher wins. A first secret has minus the time when it was made, so that the
  // older one wins; an erasure's has the time itself. Both are in Unix milliseconds.
  int64_t generation = 0;
  Digest value{};

  bool operator==(const TenantSecret&) const = default;
};

// The name of a tenant's record. It reveals nothing without the cache key.
Digest TenantName(const Digest& cache_key, std::string_view tenant);

std::string SealSecret(const Digest& cache_key, const Digest& tenant_name,
                       const TenantSecret& secret);

// Nothing if the record is empty, damaged or somebody else's.
std::optional<TenantSecret> OpenSecret(const Digest& cache_key, const Digest& tenant_name,
                                       std::string_view record);

}  // namespace kvkeep
