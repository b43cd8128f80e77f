#include "server/api/routes.h"

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "server/api/anthropic/anthropic.h"
#include "server/api/cache/cache_routes.h"
#include "server/api/discovery.h"
#include "server/api/generate.h"
#include "server/api/metrics.h"
#include "server/api/openai/openai.h"
#include "server/api/render.h"
#include "server/api/responses/responses.h"
#include "server/http/anthropic_error.h"
#include "server/http/erasure.h"
#include "server/monitor/page/page_routes.h"

namespace kvkeep {
namespace {

// The handler of a POST, on a worker. `body` is the call's JSON.
using Endpoint = std::function<Status(const ServedModel&, const Call&, const Field& body)>;
using Parser = Result<ApiRequest> (*)(const Field& body, const ServedModel&, const PromptBuilder&);

// An API parses the body, and words the reply, and all between is shared.
Endpoint Generating(Parser parse, const MakeReplyFormat& make_format) {
  return [=](const ServedModel& model, const Call& call, const Field& body) {
    const PromptBuilder prompts = PromptsFor(model, call, body);
    return parse(body, model, prompts).and_then([&](ApiRequest request) {
      return Generate(model, call, prompts, std::move(request), make_format);
    });
  };
}

Endpoint Rendering(Parser parse, const char* id_prefix) {
  return [=](const ServedModel& model, const Call& call, const Field& body) {
    const PromptBuilder prompts = PromptsFor(model, call, body);
    return parse(body, model, prompts).and_then([&](ApiRequest request) {
      return Render(model, call, prompts, std::move(request), id_prefix);
    });
  };
}

// Refuses the fields of other APIs, whose client has the wrong route.
Endpoint Refuse(std::vector<UnsupportedField> foreign, const std::vector<UnsupportedField>& more,
                Endpoint endpoint) {
  foreign.insert(foreign.end(), more.begin(), more.end());
  return [foreign = std::move(foreign), endpoint = std::move(endpoint)](
             const ServedModel& model, const Call& call, const Field& body) -> Status {
    RejectFields(body, foreign);
    return body.status() ? endpoint(model, call, body) : body.status();
  };
}

// Refuses a request that names another model. Anthropic's agents ask for its models by name, so
// the routes that they use do without this.
Endpoint CheckModel(Endpoint endpoint) {
  return [endpoint = std::move(endpoint)](const ServedModel& model, const Call& call,
                                          const Field& body) -> Status {
    const std::string name = body["model"].String(4096).value_or("");
    if (!body.status()) return body.status();
    if (name.empty() || name == model.name) return endpoint(model, call, body);
    call.responder.Send(openai::ModelNotFoundResponse(model, name));
    return {};
  };
}

Route Post(const ServedModel& model, std::string path, Endpoint endpoint,
           std::function<HttpResponse(HttpResponse)> reword_error = std::identity()) {
  const auto handle = [endpoint = std::move(endpoint), &model](const Call& call) {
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
            const auto caller = model.tenants.Authenticate(request);
            responder.Send(MetricsResponse(model, caller != nullptr && caller->admin));
          }};
}

}  // namespace

HttpService MakeService(const ServedModel& model) {
  const auto as_openai = [](Endpoint endpoint) {
    return CheckModel(Refuse(anthropic::kOwnFields, responses::kOwnFields, std::move(endpoint)));
  };
  const auto as_response = [](Endpoint endpoint) {
    std::vector<UnsupportedField> of_chats = openai::kOwnFields;
    std::erase_if(of_chats, [](const auto& field) { return field.name == "parallel_tool_calls"; });
    return CheckModel(Refuse(std::move(of_chats), anthropic::kOwnFields, std::move(endpoint)));
  };
  const auto as_message = [](Endpoint endpoint) {
    return Refuse(openai::kOwnFields, responses::kOwnFields, std::move(endpoint));
  };
  HttpService service = ServiceFor(
      model.tenants,
      {
          Post(model, "/v1/chat/completions",
               as_openai(Generating(openai::ParseChat, openai::ChatFormat))),
          Post(model, "/v1/completions",
               as_openai(Generating(openai::ParseCompletion, openai::CompletionFormat))),
          Post(model, "/v1/responses", as_response(responses::ServeCreate)),
          Post(model, "/v1/responses/input_tokens", as_response(responses::ServeCountTokens)),
          Post(model, "/v1/messages",
               as_message(Generating(anthropic::ParseMessages, anthropic::MessageFormat)),
               AsAnthropicError),
          Post(model, "/v1/messages/count_tokens", anthropic::ServeCountTokens, AsAnthropicError),
          Post(model, "/v1/chat/completions/render",
               as_openai(Rendering(openai::ParseChat, "chatcmpl-"))),
          Post(model, "/v1/completions/render",
               as_openai(Rendering(openai::ParseCompletion, "cmpl-"))),
          Post(model, "/v1/responses/render", as_response(responses::ServeRender)),
          Post(model, "/v1/messages/render",
               as_message(Rendering(anthropic::ParseMessages, "msg_")), AsAnthropicError),
          Post(model, "/tokenize",
               CheckModel(Refuse({}, responses::kOwnFields, openai::ServeTokenize))),
          Post(model, "/detokenize", CheckModel(openai::ServeDetokenize)),
          openai::TokenizerInfoRoute(model),
          Post(model, "/v1/cache/explain", ServeExplain),
          Post(model, "/v1/cache/warm", ServeWarm),
          EraseRoute(model.tenants, std::bind_front(ServeEraseCache, std::cref(model))),
          GuardedRoute("POST", "/reset_prefix_cache", Route::Thread::kWorker, model.tenants,
                       Access::kAdmin, std::bind_front(ServeResetPrefixCache, std::cref(model))),
          HealthRoute(model),
          MetricsRoute(model),
      });
  service.yields_cpu = true;
  for (Route& route : openai::ModelRoutes(model)) service.routes.push_back(std::move(route));
  for (Route& route : responses::StoredRoutes(model)) service.routes.push_back(std::move(route));
  for (Route& route : DiscoveryRoutes(model)) service.routes.push_back(std::move(route));
  for (Route& route : PageRoutes()) service.routes.push_back(std::move(route));
  return service;
}

}  // namespace kvkeep
