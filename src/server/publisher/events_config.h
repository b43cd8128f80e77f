// vLLM's KVEventsConfig, and what its endpoints mean on this server. Plain values.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

inline constexpr std::string_view kIpcScheme = "ipc://";

struct EventEndpoint {
  std::string address;  // As ZeroMQ takes it. Empty is none.
  bool binds = true;
  bool is_local = true;  // Only this machine can be at the other end.
};

struct KvEventsConfig {
  EventEndpoint endpoint{"tcp://127.0.0.1:5557"};
  EventEndpoint replay_endpoint;
  int32_t buffer_steps = 10'000;
  int32_t hwm = 100'000;             // 0 is no limit.
  int32_t max_queue_size = 100'000;  // Likewise.
  std::string topic;
};

// Nothing if the JSON leaves events off. A `*` in an endpoint is `listen_host`, so that events go
// no further than the API does.
Result<std::optional<KvEventsConfig>> ParseKvEventsConfig(std::string_view text,
                                                          const std::string& listen_host);

}  // namespace kvkeep
