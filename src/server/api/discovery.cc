#include "server/api/discovery.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "server/publisher/event_publisher.h"

namespace kvkeep {
namespace {

Route ConstantRoute(std::string path, const Json& body) {
  return {"GET", std::move(path), Route::Thread::kIo,
          [response = JsonResponse(body)](const HttpRequest&, const Responder& responder) {
            responder.Send(response);
          }};
}

// For `*`, a router takes the host at which it has found this server.
Json EndpointJson(const EventEndpoint& endpoint) {
  const std::string& address = endpoint.address;
  if (address.starts_with("tcp://0.0.0.0:") || address.starts_with("tcp://[::]:")) {
    return "tcp://*" + address.substr(address.rfind(':'));
  }
  return address.empty() ? Json() : Json(address);
}

// By data-parallel rank, as in vLLM. vllm-router also wants the format stated.
Json EventSources(const ServedModel& model) {
  if (model.kv_events == nullptr) return Json::object();
  const KvEventsConfig& config = model.kv_events->config();
  return {{"0",
           {{"enable_kv_cache_events", true},
            {"publisher", "zmq"},
            {"endpoint", EndpointJson(config.endpoint)},
            {"replay_endpoint", EndpointJson(config.replay_endpoint)},
            {"buffer_steps", config.buffer_steps},
            {"hwm", config.hwm},
            {"max_queue_size", config.max_queue_size},
            {"topic", config.topic},
            {"encoding", "msgpack"},
            {"schema_version", 1}}}};
}

}  // namespace

std::vector<Route> DiscoveryRoutes(const ServedModel& model) {
  const auto load = [&model](const HttpRequest&, const Responder& responder) {
    const EngineStats stats = model.engine.stats();
    responder.Send(
        JsonResponse({{"server_load", stats.requests_running + stats.requests_waiting}}));
  };
  const Json info = {{"model_id", model.name},
                     {"kv_block_size", model.engine.layout().block_tokens()}};
  return {ConstantRoute("/get_server_info", info),
          ConstantRoute("/kv_event_sources", EventSources(model)),
          ConstantRoute("/version", {{"version", KVKEEP_VERSION}}),
          {"GET", "/load", Route::Thread::kIoPaced, load}};
}

}  // namespace kvkeep
