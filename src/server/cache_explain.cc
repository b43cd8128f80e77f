// POST /v1/cache/explain
#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/endpoints.h"
#include "server/prompt_map.h"
#include "server/request_prompts.h"
#include "server/responses.h"

namespace kvkeep {
namespace {

std::string_view CauseOf(MissReason reason) {
  switch (reason) {
    case MissReason::kNeverSeen:
      return "were never seen";
    case MissReason::kEvicted:
      return "were evicted";
    case MissReason::kExpired:
      return "expired";
    case MissReason::kDiverged:
      return "diverged from a recent prompt";
    case MissReason::kPartialBlock:
      return "were seen, but do not fill a block before the last token";
    case MissReason::kCachingOff:
      break;
  }
  return "miss because prefix caching is off";
}

Json DescribeDivergence(const PromptMap& map, int32_t token, std::string& summary) {
  const PromptPlace place = map.PlaceOf(token);
  summary += fmt::format(" at token {}", token);
  if (place.field) summary += ", in " + *place.field;
  if (place.character) summary += fmt::format(" at character {}", *place.character);
  return {{"token", token},
          {"message", OrNull(place.message)},
          {"field", OrNull(place.field)},
          {"character", OrNull(place.character)},
          {"text", place.excerpt}};
}

HttpResponse ExplanationResponse(const Explanation& explanation, const PromptMap& map) {
  std::string summary = fmt::format("{} of {} tokens would hit.", explanation.cached_tokens,
                                    explanation.prompt_tokens);
  Json misses = Json::array();
  for (const Miss& miss : explanation.misses) {
    Json entry = {{"reason", NameOf(miss.reason)},
                  {"first_token", miss.first_token},
                  {"tokens", miss.tokens}};
    summary += fmt::format(" The next {} {}", miss.tokens, CauseOf(miss.reason));
    if (miss.reason == MissReason::kDiverged) {
      entry["diverged_at"] = DescribeDivergence(map, miss.diverged_at, summary);
    }
    summary += '.';
    misses.push_back(std::move(entry));
  }
  return JsonResponse({{"object", "cache.explanation"},
                       {"prompt_tokens", explanation.prompt_tokens},
                       {"cached_tokens", explanation.cached_tokens},
                       {"cached_tokens_by_tier", explanation.tier_tokens},
                       {"misses", std::move(misses)},
                       {"summary", std::move(summary)}});
}

}  // namespace

Status ServeExplain(const ServedModel& model, const Call& call, const Field& body) {
  Result<GenerationRequest> request =
      ReadOnePrompt(body, PromptsFor(model, call.tenant.name, body));
  if (!request) return Fail(request.error());
  std::vector<Token>& prompt = request->prompts.front();
  const auto map = std::make_shared<const PromptMap>(body, model.vocabulary, prompt);
  return model.engine.Explain(
      {.prompt = std::move(prompt),
       .received_at = call.request.received_at,
       .tenant = call.tenant.name,
       .cache_salt = request->cache_salt,
       .context_bound = request->context_bound},
      [map, responder = call.responder](const Explanation& explanation) {
        responder.SendFromWorker([=] { return ExplanationResponse(explanation, *map); });
      });
}

}  // namespace kvkeep
