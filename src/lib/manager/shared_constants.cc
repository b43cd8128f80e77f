#include "lib/manager/shared_constants.h"

#include <fmt/format.h>

#include <memory>

#include "lib/cache/block_keys.h"
#include "lib/store/stored_constants.h"
#include "lib/store/tier_link.h"

namespace kvkeep {

const std::string& ServedNumericsId(const ModelInfo& info, const EngineOptions& options) {
  return options.numerics_id.empty() ? info.numerics_id : options.numerics_id;
}

void ShareKvConstants(const ModelInfo& info, const EngineOptions& options, TierBackends& backends,
                      const std::function<Status(std::string_view)>& adopt) {
  if (info.kv_constants.empty() || backends.stores.empty()) return;
  const Digest key = ModelKey(info.identity, ServedNumericsId(info, options), info.layout);
  const StoredConstants own(backends.cache_key, key, info.kv_constants);
  for (const StoreBackend& backend : backends.stores) {
    const std::optional<std::string> stored =
        own.Read(*backend.store, backends.now() + kBackgroundTimeout);
    if (!stored) continue;
    const Status adopted = *stored == info.kv_constants ? Status() : adopt(*stored);
    if (adopted) break;
    if (options.on_notice) {
      options.on_notice(fmt::format("The {} cache's blocks for this KV setting are misses: {}",
                                    backend.name, adopted.error().message));
    }
  }
  const auto kept = std::make_shared<StoredConstants>(backends.cache_key, key, info.kv_constants);
  for (StoreBackend& backend : backends.stores) backend.constants = kept;
}

}  // namespace kvkeep
