#include "server/api/generation_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/units.h"
#include "server/api/bound_fields.h"
#include "server/api/gated_fields.h"
#include "server/api/unsupported_parameters.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxLogitBiases = 1024;
constexpr int64_t kMaxRepliesPerPrompt = 128;
constexpr size_t kMaxDurationBytes = 32;
constexpr std::chrono::hours kMaxRequestedRetention{24};

SamplingOptions ReadSampling(const Field& body, SamplingOptions options) {
  // Dividing logits by less than this could overflow, and would pick the likeliest token anyway.
  const double temperature = body["temperature"].Number(0, 2).value_or(options.temperature);
  const bool samples = body["do_sample"].Bool().value_or(true) && temperature >= 1e-5;
  options.temperature = samples ? temperature : 0;
  options.top_p = std::max<double>(body["top_p"].Number(0, 1).value_or(options.top_p), FLT_MIN);
  options.top_k =
      std::max<int64_t>(body["top_k"].Integer(-1, INT32_MAX).value_or(options.top_k), 0);
  options.min_p = body["min_p"].Number(0, 1).value_or(options.min_p);
  options.presence_penalty = body["presence_penalty"].Number(-2, 2).value_or(0);
  options.frequency_penalty = body["frequency_penalty"].Number(-2, 2).value_or(0);
  options.repetition_penalty =
      body["repetition_penalty"].Number(0.01, 100).value_or(options.repetition_penalty);
  options.seed = body["seed"].Integer(INT64_MIN, INT64_MAX);
  if (options.seed == -1) options.seed.reset();  // As in vLLM and llama.cpp.
  return options;
}

// Anthropic's field, or vLLM's, in which -1 is no budget.
std::optional<int32_t> ReadReasoningBudget(const Field& body) {
  const std::optional<int64_t> vllms = body["thinking_token_budget"].Integer(-1, INT32_MAX);
  const int64_t tokens =
      body["thinking"]["budget_tokens"].Integer(0, INT32_MAX).value_or(vllms.value_or(-1));
  return tokens < 0 ? std::nullopt : std::optional<int32_t>(tokens);
}

int32_t ReadMaxTokens(const Field& body, int32_t fallback) {
  const int64_t older =
      body["max_tokens"].Integer(std::min(fallback, 1), INT64_MAX).value_or(fallback);
  const int64_t limit = body["max_completion_tokens"].Integer(1, INT64_MAX).value_or(older);
  return std::min<int64_t>(limit, INT32_MAX);
}

// As in vLLM, `n` is also the width of a beam search, unless `best_of` makes that wider.
std::optional<BeamOptions> ReadBeams(const Field& body, const GenerationRequest& request,
                                     int32_t max_beams) {
  const int32_t replies = request.replies_per_prompt;
  const Field best_of = body["best_of"];
  const BeamOptions beams{.width = static_cast<int32_t>(
                              best_of.Integer(replies, kMaxRepliesPerPrompt).value_or(replies)),
                          .length_penalty = body["length_penalty"].Number(-10, 10).value_or(1)};
  if (!body["use_beam_search"].Bool().value_or(false)) {
    if (beams.width != replies) {
      best_of.Reject("above 'n' is supported only with 'use_beam_search'", ErrorCode::kUnsupported);
    }
    return std::nullopt;
  }
  if (beams.width > max_beams) {
    (best_of.present() ? best_of : body["n"])
        .Reject(fmt::format("is over the {} beams that this server runs at once", max_beams));
  }
  const SamplingOptions& sampling = request.reply.sampling;
  for (const auto& [name, set] : {std::pair{"stop", !request.reply.stop_strings.empty()},
                                  {"thinking_token_budget", request.reasoning_budget.has_value()},
                                  {"presence_penalty", sampling.presence_penalty != 0},
                                  {"frequency_penalty", sampling.frequency_penalty != 0},
                                  {"repetition_penalty", sampling.repetition_penalty != 1}}) {
    if (!set || !body[name].present()) continue;  // A search has no use for the model's default.
    body[name].Reject("is not supported with 'use_beam_search'", ErrorCode::kUnsupported);
  }
  return beams;
}

// OpenAI has spelt its default in two ways, and has a newer field for the same purpose. Any other
// duration is an extension.
CacheRetention ReadRetention(const Field& body) {
  CacheRetention retention;
  for (const Field& field : {body["prompt_cache_retention"], body["prompt_cache_options"]["ttl"]}) {
    const std::optional<std::string> text = field.String(kMaxDurationBytes);
    if (!text || text == "in_memory" || text == "in-memory") continue;
    const Result<std::chrono::milliseconds> time = ParseDuration(*text);
    if (!time || *time > kMaxRequestedRetention) {
      field.Reject("must be 'in_memory', '24h', or a shorter time such as '30m'");
    }
    retention.time = std::max(retention.time, time.value_or(retention.time));
  }
  return retention;
}

}  // namespace

GenerationRequest ReadGenerationRequest(const Field& body, int32_t default_max_tokens,
                                        int32_t max_beams, const GenerationDefaults& defaults) {
  RejectUnsupportedParameters(body);
  GenerationRequest request{
      .replies_per_prompt =
          static_cast<int32_t>(body["n"].Integer(1, kMaxRepliesPerPrompt).value_or(1)),
      .reply = {.sampling = ReadSampling(body, defaults.sampling),
                .stop_strings = ReadStopStrings(body["stop"]),
                .ignore_eos = body["ignore_eos"].Bool().value_or(false),
                .skip_special_tokens = body["skip_special_tokens"].Bool().value_or(true)},
      .max_tokens = ReadMaxTokens(body, std::min(default_max_tokens, defaults.max_tokens)),
      .reasoning_budget = ReadReasoningBudget(body),
      .cache_salt = ReadCacheSalt(body),
      .context_bound = ReadContextBound(body),
      .priority = ReadPriority(body),
      .stream = body["stream"].Bool().value_or(false),
      .include_usage = body["stream_options"]["include_usage"].Bool().value_or(false),
      .retention = ReadRetention(body)};
  request.beams = ReadBeams(body, request, max_beams);
  if (request.include_usage && !request.stream) body["stream_options"].Reject("needs 'stream'");
  return request;
}

StopStrings ReadStopStrings(const Field& stop) {
  if (stop.present() && !stop.is_string() && !stop.is_array()) {
    stop.Reject("must be a string or an array of strings");
  }
  std::vector<std::string> strings;
  for (const Field& field : stop.is_string() ? std::vector{stop} : stop.Items(kMaxStopStrings)) {
    strings.push_back(field.String(kMaxStopBytes).value_or(""));
    if (strings.back().empty()) field.Reject("must not be empty");
  }
  return stop.status() ? StopStrings(strings) : StopStrings();
}

void ReadLogitBias(const Field& field, int32_t vocabulary_size, GenerationRequest& request) {
  const Json* biases = field.Equals("[]") ? nullptr : field.Object(kMaxLogitBiases);
  if (biases == nullptr || biases->empty()) return;
  if (request.beams)
    field.Reject("is not supported with 'use_beam_search'", ErrorCode::kUnsupported);
  for (const auto& [key, bias] : biases->items()) {
    Token token = -1;
    std::from_chars(key.data(), key.data() + key.size(), token);
    if (token < 0 || token >= vocabulary_size || key != std::to_string(token)) {
      return field.Reject(
          fmt::format("must have token ids from 0 to {} as its keys", vocabulary_size - 1));
    }
    request.reply.sampling.logit_bias.emplace_back(token, field[key].Number(-100, 100).value_or(0));
  }
}

Error BlameField(Error error, std::string_view field) {
  if (error.field.empty()) error.field = field;
  return error;
}

Status AddPrompt(Result<std::vector<Token>> prompt, std::string_view field,
                 const PromptBuilder& prompts, GenerationRequest& request) {
  const Status fits = prompt ? prompts.CheckLength(std::ssize(*prompt)) : Fail(prompt.error());
  if (!fits) return Fail(BlameField(fits.error(), field));
  if (prompt->empty()) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("'{}' must not be empty.", field),
                std::string(field));
  }
  request.prompts.push_back(std::move(*prompt));
  return {};
}

}  // namespace kvkeep
