#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <string>

#include "lib/base/strings.h"
#include "server/api/openai/openai.h"

namespace kvkeep::openai {

std::vector<Route> ModelRoutes(const ServedModel& model) {
  const Json entry = {{"id", model.name},
                      {"object", "model"},
                      {"created", std::time(nullptr)},
                      {"owned_by", "kvkeep"},
                      {"max_model_len", model.engine.max_model_len()}};
  const Json all = {{"object", "list"}, {"data", Json::array({entry})}};
  const auto list = [response = JsonResponse(all)](const Call& call) {
    call.responder.Send(response);
    return Status();
  };
  // A name often has slashes, which some clients escape and others do not.
  const auto retrieve = [&model, response = JsonResponse(entry)](const Call& call) {
    const std::string sent = call.request.path.substr(std::string_view("/v1/models/").size());
    const std::string name = PercentDecode(sent).value_or(sent);
    call.responder.Send(name == model.name ? response : ModelNotFoundResponse(model, name));
    return Status();
  };
  const Tenants& tenants = model.tenants;
  return {
      GuardedRoute("GET", "/v1/models", Route::Thread::kIo, tenants, Access::kTenant, list),
      GuardedRoute("GET", "/v1/models/*", Route::Thread::kIo, tenants, Access::kTenant, retrieve)};
}

HttpResponse ModelNotFoundResponse(const ServedModel& model, std::string_view name) {
  return ErrorResponse(
      404, fmt::format("The model '{}' does not exist. This server has '{}'.", name, model.name),
      "model", "model_not_found");
}

}  // namespace kvkeep::openai
