// POST /v1/cache/explain
//
// The engine's reasons come from the tokens of earlier prompts, and would give those away one guess
// at a time to callers who share a tenant. So they are shown only under a salt that says that
// it is a secret. Otherwise the answer follows from `cached_tokens` and what the caller itself
// sent.
#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "lib/cache/prompt_history.h"
#include "server/api/cache/cache_routes.h"
#include "server/api/shared_fields.h"

namespace kvkeep {
namespace {

constexpr std::string_view kSecretSaltPrefix = "secret:";
constexpr size_t kMinSecretSaltBytes = 16;  // After that.

// How a prompt compares with the one that its caller says it sent before.
struct Comparison {
  int32_t common_tokens = 0;
  bool diverges = false;  // Both go on from there.
};

// What a caller has shown to be its own.
struct Evidence {
  bool has_secret_salt = false;
  std::optional<Comparison> previous;
};

Result<Comparison> CompareWithPrevious(const Field& previous, const PromptBuilder& prompts,
                                       const responses::FindStored& find,
                                       std::span<const Token> prompt) {
  return ReadOnePrompt(previous, prompts, find).map([&](const TokenizedRequest& earlier) {
    const std::vector<Token>& tokens = earlier.prompts.front();
    const auto [ours, theirs] = std::ranges::mismatch(prompt, tokens);
    return Comparison{static_cast<int32_t>(ours - prompt.begin()),
                      ours != prompt.end() && theirs != tokens.end()};
  });
}

// Whole blocks that lack only a checkpoint. Without recurrent layers they would have been a hit, so
// naming them tells no more than `cached_tokens` does there. With no attention layer there are no
// such blocks, and only the history knows of those tokens.
MissRuns MissedCheckpoints(const Explanation& found, const Layout& layout) {
  const int32_t block_tokens = layout.block_tokens();
  MissRuns misses(found.cached_tokens);
  if (layout.groups().empty()) return misses;
  for (const Miss& miss : found.misses) {
    if (miss.reason != MissReason::kNoCheckpoint && miss.reason != MissReason::kCheckpointEvicted) {
      break;
    }
    misses.Until((miss.first_token + miss.tokens) / block_tokens * block_tokens, miss.reason);
  }
  return misses;
}

// They end early if the other reasons cannot be told. The history is not asked whether the previous
// prompt was ever sent, as that would confirm a guess at it.
std::vector<Miss> ShownMisses(const Explanation& found, const Evidence& evidence,
                              const Layout& layout) {
  if (found.misses.front().reason == MissReason::kCachingOff) return found.misses;
  const int32_t end = found.prompt_tokens;
  const int32_t block_tokens = layout.block_tokens();
  MissRuns misses = MissedCheckpoints(found, layout);
  if (evidence.previous && evidence.previous->common_tokens >= misses.end()) {
    const auto [common, diverges] = *evidence.previous;
    misses.Until(std::min(common, end - 1) / block_tokens * block_tokens,
                 layout.groups().empty() ? MissReason::kNoCheckpoint : MissReason::kEvicted);
    if (diverges) misses.Until(end, MissReason::kDiverged, common);
    misses.Until(common, MissReason::kPartialBlock);
    misses.Until(end, MissReason::kNeverSeen);
    return misses.runs();
  }
  if (evidence.has_secret_salt) return found.misses;
  if (end - misses.end() <= block_tokens) misses.Until(end, MissReason::kPartialBlock);
  return misses.runs();
}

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
      return "do not fill a block before the last token";
    case MissReason::kNoCheckpoint:
      return "were computed before, but have no checkpoint of the recurrent state";
    case MissReason::kCheckpointEvicted:
      return "lost their checkpoint of the recurrent state";
    case MissReason::kNotScored:
      return "were cached without their log-probabilities";
    case MissReason::kCachingOff:
      break;
  }
  return "miss because prefix caching is off";
}

Json DescribeDivergence(const PromptMap& map, int32_t token, std::string& summary) {
  const PromptLocation at = map.Locate(token);
  summary += fmt::format(" at token {}", token);
  if (at.field) summary += ", in " + *at.field;
  if (at.character) summary += fmt::format(" at character {}", *at.character);
  return {{"token", token},
          {"message", OrNull(at.message)},
          {"field", OrNull(at.field)},
          {"character", OrNull(at.character)},
          {"text", at.excerpt}};
}

HttpResponse ExplanationResponse(const Explanation& explanation, const std::vector<Miss>& shown,
                                 const PromptMap& map) {
  std::string summary = fmt::format("{} of {} tokens would hit.", explanation.cached_tokens,
                                    explanation.prompt_tokens);
  Json misses = Json::array();
  int32_t explained = explanation.cached_tokens;
  for (const Miss& miss : shown) {
    Json entry = {{"reason", NameOf(miss.reason)},
                  {"first_token", miss.first_token},
                  {"tokens", miss.tokens}};
    summary += fmt::format(" The next {} {}", miss.tokens, CauseOf(miss.reason));
    if (miss.reason == MissReason::kDiverged) {
      entry["diverged_at"] = DescribeDivergence(map, miss.diverged_at, summary);
    }
    summary += '.';
    misses.push_back(std::move(entry));
    explained += miss.tokens;
  }
  if (const int32_t tokens = explanation.prompt_tokens - explained; tokens > 0) {
    misses.push_back({{"reason", "not_cached"}, {"first_token", explained}, {"tokens", tokens}});
    summary += fmt::format(
        " The next {} are not cached. To learn why, send the earlier request as 'previous', or "
        "give your requests a 'cache_salt' of \"{}\" and {} or more random characters.",
        tokens, kSecretSaltPrefix, kMinSecretSaltBytes);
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
  const PromptBuilder prompts = PromptsFor(model, call, body);
  const responses::FindStored find = responses::StoredFor(model, call);
  Result<TokenizedRequest> request = ReadOnePrompt(body, prompts, find);
  if (!request) return Fail(request.error());
  const std::vector<Token>& prompt = request->prompts.front();
  const std::string& salt = request->options.cache_salt;
  Evidence evidence{.has_secret_salt =
                        salt.starts_with(kSecretSaltPrefix) &&
                        salt.size() >= kSecretSaltPrefix.size() + kMinSecretSaltBytes};
  if (const Field previous = body["previous"]; previous.present()) {
    const Result<Comparison> comparison = CompareWithPrevious(previous, prompts, find, prompt);
    if (!comparison) return Fail(comparison.error());
    evidence.previous = *comparison;
  }
  const auto map = std::make_shared<const PromptMap>(MapPrompt(body, model.vocabulary, prompt));
  const auto respond = [map, evidence, &layout = model.engine.layout(),
                        responder = call.responder](const Explanation& found) {
    responder.SendFromWorker([=, &layout] {
      return ExplanationResponse(found, ShownMisses(found, evidence, layout), *map);
    });
  };
  return model.engine.Explain(Submission(model, call, std::move(*request)).TakePrompt(0), respond);
}

}  // namespace kvkeep
