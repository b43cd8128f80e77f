#include "cli/kv_events_flag.h"

#include <spdlog/spdlog.h>

#include <set>
#include <utility>

#include "cli/command.h"

namespace kvkeep {

Result<std::unique_ptr<KvEventPublisher>> OpenKvEvents(const std::string& config,
                                                       const std::string& listen_host,
                                                       std::chrono::milliseconds ttl) {
  if (config.empty()) return nullptr;
  const auto parsed = ParseKvEventsConfig(config, listen_host);
  if (!parsed) return UsageError("--kv-events-config: " + parsed.error().message);
  if (!*parsed) {
    spdlog::warn(R"(KV events are off: they need "enable_kv_cache_events": true, and a publisher)");
    return nullptr;
  }
  auto publisher = KvEventPublisher::Open(**parsed, {.ttl = ttl});
  if (!publisher) return publisher;
  const EventEndpoint& live = (*publisher)->config().endpoint;
  const EventEndpoint& replay = (*publisher)->config().replay_endpoint;
  spdlog::info("KV events: {} {}{}", live.binds ? "published at" : "sent to a subscriber at",
               live.address, replay.address.empty() ? "" : ", and replayed at " + replay.address);
  if (!live.is_local || !replay.is_local) {
    spdlog::warn(
        "KV events leave this machine with no key and no encryption, and hold prompts' tokens: "
        "let only the router reach them");
  }
  return publisher;
}

void SetKvEventTenants(KvEventPublisher& publisher, const std::vector<Tenant>& tenants) {
  std::set<std::string> names;
  for (const Tenant& tenant : tenants) {
    if (tenant.kv_events) names.insert(tenant.name);
  }
  if (names.empty()) {
    spdlog::warn(R"(KV events will be empty, since no tenant has "kv_events": true)");
  }
  publisher.set_tenants(std::move(names));
}

}  // namespace kvkeep
