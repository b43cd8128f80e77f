// What routers and platforms ask a replica about itself.
#pragma once

#include <vector>

#include "server/generation/served_model.h"
#include "server/http/http.h"

namespace kvkeep {

// GET /get_server_info, /kv_event_sources, /load and /version. They borrow `model`. A router asks
// before it has a caller's key, so like /metrics they need none, and they tell no more than it does
// but where the events are.
std::vector<Route> DiscoveryRoutes(const ServedModel& model);

}  // namespace kvkeep
