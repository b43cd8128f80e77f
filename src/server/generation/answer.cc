#include "server/generation/answer.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <memory>
#include <utility>

#include "lib/base/strings.h"
#include "server/generation/generation.h"
#include "server/generation/response_cache.h"

namespace kvkeep {
namespace {

using CacheUse = ReplyWriter::CacheUse;

bool IsDeterministic(const GenerationRequest& request) {
  return request.beams || request.reply.sampling.temperature == 0 || request.reply.sampling.seed;
}

// The priority is in the key too, so that nobody joins a generation that will make it wait longer.
Digest ResponseKey(const ServedModel& model, const GenerationRequest& request, const Call& call,
                   uint64_t epoch) {
  const SamplingOptions& sampling = request.reply.sampling;
  const BeamOptions beams = request.beams.value_or(BeamOptions{.width = 0});
  const ContextBound bound = request.context_bound.value_or(model.engine.options().context_bound);
  Hasher hasher;
  hasher.Add("tenant", call.tenant.name).Add("salt", request.cache_salt);
  hasher.Add("epoch", static_cast<int64_t>(epoch));
  for (const auto& prompt : request.prompts) hasher.Add("prompt", std::as_bytes(std::span(prompt)));
  for (const auto& stop : request.reply.stop_strings.patterns()) hasher.Add("stop", stop.text);
  const ReplySyntax& syntax = *request.reply.syntax;
  if (request.reply.grammar) hasher.Add("grammar", request.reply.grammar->gbnf);
  if (syntax.tool_format != nullptr) hasher.Add("tool format", syntax.tool_format->name());
  for (const std::string& name : syntax.tool_names) hasher.Add("tool", name);
  for (const int64_t number :
       std::initializer_list<int64_t>{static_cast<int64_t>(syntax.reasoning), syntax.single_call,
                                      syntax.text_is_json, request.reasoning_budget.value_or(-1)}) {
    hasher.Add("syntax", number);
  }
  for (const auto& [token, bias] : sampling.logit_bias) {
    hasher.Add("biased", int64_t{token}).Add("bias", std::bit_cast<int64_t>(double{bias}));
  }
  if (sampling.seed) hasher.Add("seed", *sampling.seed);
  for (const int64_t number : std::initializer_list<int64_t>{
           request.replies_per_prompt, request.max_tokens, request.priority,
           request.reply.ignore_eos, request.reply.skip_special_tokens, sampling.top_k,
           sampling.top_logprobs.value_or(-1), beams.width, bound.window_tokens, bound.sink_tokens,
           bound.budget_tokens}) {
    hasher.Add("integer", number);
  }
  for (const double number : std::initializer_list<double>{
           sampling.temperature, sampling.top_p, sampling.min_p, sampling.presence_penalty,
           sampling.frequency_penalty, sampling.repetition_penalty, beams.length_penalty}) {
    hasher.Add("number", std::bit_cast<int64_t>(number));
  }
  return hasher.Finish();
}

}  // namespace

void Answer(const ServedModel& model, GenerationRequest request, const MakeReplyFormat& make_format,
            const Call& call) {
  const auto join = [&](Generation& generation, CacheUse use) {
    return generation.Join(std::make_shared<ReplyWriter>(model, request, make_format, call, use),
                           call.responder);
  };
  request.priority = std::max(request.priority, call.tenant.min_priority);
  if (!model.engine.options().admission.enable_priorities) request.priority = 0;
  ResponseCache* cache = model.response_cache;
  const std::string control = ToLower(call.request.Header("cache-control"));
  if (cache == nullptr || !IsDeterministic(request) ||
      control.find("no-store") != std::string::npos) {
    const auto generation = std::make_shared<Generation>(model, request);
    join(*generation, cache == nullptr ? CacheUse::kOff : CacheUse::kBypass);
    return generation->Start(std::move(request), call);
  }

  const uint64_t epoch = model.engine.ErasureEpoch(call.tenant.name);
  const Digest key = ResponseKey(model, request, call, epoch);
  const auto fresh = std::make_shared<Generation>(
      model, request,
      Generation::Keeper{std::bind_front(&ResponseCache::Reserve, cache, key),
                         std::bind_front(&ResponseCache::Forget, cache, key)});
  const auto claim = [&](bool replace) {
    return cache->Claim(key, call.tenant.name, epoch, call.request.received_at, fresh, replace);
  };
  const bool refresh = control.find("no-cache") != std::string::npos;
  if (const auto found = claim(refresh); found != fresh) {
    // A hit never reaches the engine's look-up, which would hear of another server's erasure.
    if (model.engine.RecheckErasureEpoch(call.tenant.name) != epoch) {
      return Answer(model, std::move(request), make_format, call);
    }
    if (join(*found, CacheUse::kHit)) return;
    claim(/*replace=*/true);
  }
  // Another client can have joined and left again since the claim, which ends a generation.
  if (!join(*fresh, refresh ? CacheUse::kBypass : CacheUse::kMiss)) {
    return Answer(model, std::move(request), make_format, call);
  }
  fresh->Start(std::move(request), call);
}

}  // namespace kvkeep
