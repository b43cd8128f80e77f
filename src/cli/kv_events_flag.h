// --kv-events-config
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "server/http/tenants.h"
#include "server/publisher/event_publisher.h"

namespace kvkeep {

// Null if `config` is empty or leaves events off. Logs where events go.
Result<std::unique_ptr<KvEventPublisher>> OpenKvEvents(const std::string& config,
                                                       const std::string& listen_host,
                                                       std::chrono::milliseconds ttl);

// From now on, events are of those that have opted in.
void SetKvEventTenants(KvEventPublisher& publisher, const std::vector<Tenant>& tenants);

}  // namespace kvkeep
