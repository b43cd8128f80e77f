// KV events in msgpack, as vLLM's KVEventBatch: [time, events, rank].
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kvkeep/kv_events.h"

namespace kvkeep {

// As many payloads as keep each far below what routers take, and none for no events. With `clears`
// the first begins with AllBlocksCleared.
std::vector<std::string> EncodeKvEvents(std::span<const KvEvent> events, bool clears = false);

}  // namespace kvkeep
