#include "server/api/routes.h"

#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/anthropic/anthropic_reply.h"
#include "server/api/endpoints.h"
#include "server/api/metrics.h"
#include "server/api/openai/models.h"
#include "server/http/responses.h"
#include "server/monitor/page/page_routes.h"

namespace kvkeep {
namespace {

using Endpoint = Status (*)(const ServedModel&, const Call&, const Field&);

Status Serve(Endpoint endpoint, const ServedModel& model, const Call& call) {
  const Result<Json> document = ParseJson(call.request.body);
  if (!document) return Fail(document.error());
  const Field body(*document);
  const std::string name = body["model"].String(4096).value_or("");
  if (!body.status()) return body.status();
  if (name.empty() || name == model.name) return endpoint(model, call, body);
  call.responder.Send(ModelNotFoundResponse(model, name));
  return {};
}

Route Post(std::string path, Endpoint endpoint, const ServedModel& model) {
  return GuardedRoute(
      "POST", std::move(path), Route::Thread::kWorker, model.tenants, Access::kTenant,
      [endpoint, &model](const Call& call) { return Serve(endpoint, model, call); });
}

// `model` is not checked, since Anthropic's agents ask for its models by name.
Route PostForAnyModel(std::string path, Endpoint endpoint, const ServedModel& model,
                      std::function<HttpResponse(HttpResponse)> reword_error = std::identity()) {
  const auto handle = [endpoint, &model](const Call& call) {
    return ParseJson(call.request.body).and_then([&](const Json& document) {
      return endpoint(model, call, Field(document));
    });
  };
  return GuardedRoute("POST", std::move(path), Route::Thread::kWorker, model.tenants,
                      Access::kTenant, handle, std::move(reword_error));
}

// These two need no key and no worker, so they are answered under any load.
Route HealthRoute(const ServedModel& model) {
  return {"GET", "/health", Route::Thread::kIo,
          [&model](const HttpRequest&, const Responder& responder) {
            responder.Send(HealthResponse(model));
          }};
}

Route MetricsRoute(const ServedModel& model) {
  return {"GET", "/metrics", Route::Thread::kIoPaced,
          [&model](const HttpRequest& request, const Responder& responder) {
            const Tenant* caller = model.tenants.Authenticate(request);
            responder.Send(MetricsResponse(model, caller != nullptr && caller->admin));
          }};
}

}  // namespace

HttpService MakeService(const ServedModel& model) {
  HttpService service = ServiceFor(
      model.tenants,
      {
          Post("/v1/chat/completions", ServeChatCompletion, model),
          Post("/v1/completions", ServeCompletion, model),
          PostForAnyModel("/v1/messages", ServeMessages, model, AnthropicError),
          PostForAnyModel("/v1/messages/count_tokens", ServeCountTokens, model, AnthropicError),
          Post("/tokenize", ServeTokenize, model),
          PostForAnyModel("/v1/cache/explain", ServeExplain, model),
          PostForAnyModel("/v1/cache/warm", ServeWarm, model),
          GuardedRoute("DELETE", "/v1/cache", Route::Thread::kWorker, model.tenants,
                       Access::kTenant, std::bind_front(ServeEraseCache, std::cref(model))),
          GuardedRoute("POST", "/reset_prefix_cache", Route::Thread::kWorker, model.tenants,
                       Access::kAdmin, std::bind_front(ServeResetPrefixCache, std::cref(model))),
          HealthRoute(model),
          MetricsRoute(model),
      });
  service.yields_cpu = true;
  for (Route& route : ModelRoutes(model)) service.routes.push_back(std::move(route));
  for (Route& route : PageRoutes()) service.routes.push_back(std::move(route));
  return service;
}

}  // namespace kvkeep
