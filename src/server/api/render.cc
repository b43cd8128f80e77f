#include "server/api/render.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "server/generation/prompt.h"
#include "server/generation/reply.h"
#include "server/generation/submission.h"

namespace kvkeep {
namespace {

// In vLLM's words. Lists are left out: a batch would repeat them for each of its prompts.
Json SamplingParams(const GenerationOptions& options, int64_t room_tokens) {
  const SamplingOptions& sampling = options.sampling;
  return {{"n", options.replies_per_prompt},
          {"max_tokens", std::min<int64_t>(options.max_tokens, room_tokens)},
          {"min_tokens", std::min<int64_t>(sampling.min_tokens, room_tokens)},
          {"temperature", sampling.temperature},
          {"top_p", sampling.top_p},
          {"top_k", sampling.top_k},
          {"min_p", sampling.min_p},
          {"presence_penalty", sampling.presence_penalty},
          {"frequency_penalty", sampling.frequency_penalty},
          {"repetition_penalty", sampling.repetition_penalty},
          {"seed", sampling.seed ? Json(*sampling.seed) : Json()},
          {"ignore_eos", options.ignore_eos},
          {"skip_special_tokens", options.skip_special_tokens}};
}

// vLLM's GenerateRequest.
Json RenderedPrompt(const ServedModel& model, const TokenizedRequest& request,
                    const std::vector<Token>& prompt, std::string id) {
  const GenerationOptions& options = request.options;
  const int64_t context = model.engine.max_model_len(*options.context_bound);
  Json rendered = {{"request_id", std::move(id)},
                   {"model", model.name},
                   {"sampling_params", SamplingParams(options, context - std::ssize(prompt))},
                   {"features", nullptr},
                   {"stream", request.delivery.stream},
                   {"cache_salt", options.cache_salt.empty() ? Json() : Json(options.cache_salt)},
                   {"priority", options.priority}};
  rendered["token_ids"] = prompt;
  return rendered;
}

}  // namespace

Status Render(const ServedModel& model, const Call& call, const PromptBuilder& prompts,
              ApiRequest request, std::string_view id_prefix) {
  const bool is_chat = std::holds_alternative<Chat>(request.input);
  Result<TokenizedRequest> tokenized = MakePrompt(std::move(request), prompts);
  if (!tokenized) return Fail(tokenized.error());
  const Submission submission(model, call, std::move(*tokenized));
  const TokenizedRequest& made = submission.request();
  const std::string id = RandomId(id_prefix);
  Json all = Json::array();
  for (const std::vector<Token>& prompt : made.prompts) {
    all.push_back(RenderedPrompt(
        model, made, prompt, made.prompts.size() == 1 ? id : fmt::format("{}-{}", id, all.size())));
  }
  call.responder.Send(JsonResponse(is_chat ? all.front() : all));
  return {};
}

}  // namespace kvkeep
