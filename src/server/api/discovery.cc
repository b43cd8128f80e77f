#include "server/api/discovery.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

namespace kvkeep {
namespace {

Route ConstantRoute(std::string path, const Json& body) {
  return {"GET", std::move(path), Route::Thread::kIo,
          [response = JsonResponse(body)](const HttpRequest&, const Responder& responder) {
            responder.Send(response);
          }};
}

// By data-parallel rank, as in vLLM. vllm-router also wants the format stated.
Json EventSources(const ServedModel& model) {
  if (!model.kv_event_source) return Json::object();
  const auto& [endpoint, replay_endpoint, topic] = *model.kv_event_source;
  return {{"0",
           {{"enable_kv_cache_events", true},
            {"publisher", "zmq"},
            {"endpoint", endpoint},
            {"replay_endpoint", replay_endpoint.empty() ? Json() : Json(replay_endpoint)},
            {"topic", topic},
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
