// Turns the body that a tenant sent into the one that the upstream gets.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "lib/base/digest.h"

namespace kvkeep {

struct Rewritten {
  std::string body;
  int32_t priority = 0;
  int64_t sequences = 1;  // One for each choice, or beam, of each prompt.
};

// Takes out `priority` and a `service_tier` of `flex`, and puts in a `cache_salt` that only `key`,
// the tenant and the request's own salt decide. Media are scoped as below. All other members keep
// their bytes and their order.
Result<Rewritten> Rewrite(std::string_view body, std::string_view tenant, const Digest& key);

// vLLM's caches of media know no salt. They name an item by its part's `uuid`, and otherwise by its
// content. So this makes each `uuid` depend on that same salt, and gives one to inline media.
Result<std::string> ScopeMedia(std::string_view body, std::string_view tenant, const Digest& key);

}  // namespace kvkeep
