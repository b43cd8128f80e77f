#include "server/api/shared_fields.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <charconv>
#include <chrono>
#include <optional>
#include <stop_token>
#include <utility>

#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "server/text/word_memos.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxMessages = 16384;
constexpr size_t kMaxToolNameBytes = 256;
constexpr size_t kMaxTemplateArguments = 64;
constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxStopTokens = 128;
constexpr size_t kMaxLogitBiases = 1024;
constexpr int64_t kMaxRepliesPerPrompt = 128;
constexpr size_t kMaxDurationBytes = 32;
constexpr std::chrono::hours kMaxRequestedRetention{24};

SamplingOptions ReadSampling(const Field& body, SamplingOptions options) {
  // Dividing logits by less than this could overflow, and would pick the likeliest token anyway.
  const double temperature = body["temperature"].Number(0, 2).value_or(options.temperature);
  const bool samples = body["do_sample"].Bool().value_or(true) && temperature >= 1e-5;
  options.temperature = samples ? temperature : 0;
  // At 0 it still keeps the likeliest token. A `top_k` of -1 is vLLM's older word for all.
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

// The newer name wins. A limit beyond the context is no error, but a cap that is never reached.
// As in llama.cpp's server, -1 is no limit.
int32_t ReadMaxTokens(const Field& body, int32_t fallback) {
  const auto read = [&](const char* key, int64_t min) {
    return body[key].Equals("-1") ? INT64_MAX : body[key].Integer(min, INT64_MAX);
  };
  const int64_t least = body["echo"].Equals("true") ? 0 : std::min(fallback, 1);
  const int64_t older = read("max_tokens", least).value_or(fallback);
  const int64_t limit = read("max_completion_tokens", 1).value_or(older);
  return std::min<int64_t>(limit, INT32_MAX);
}

// As in vLLM, `n` is also the width of a beam search, unless `best_of` makes that wider.
std::optional<BeamOptions> ReadBeams(const Field& body, const GenerationOptions& options,
                                     int32_t max_beams) {
  const int32_t replies = options.replies_per_prompt;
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
  const SamplingOptions& sampling = options.sampling;
  for (const auto& [name, set] : {std::pair{"stop", !options.stop_strings.empty()},
                                  {"stop_token_ids", !body["stop_token_ids"].Equals("[]")},
                                  {"min_tokens", !body["min_tokens"].Equals("0")},
                                  {"echo", !body["echo"].Equals("false")},
                                  {"prompt_logprobs", true},
                                  {"structured_outputs", true},
                                  {"thinking_token_budget", options.reasoning_budget.has_value()},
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

// Nothing if the request leaves it to the server.
std::optional<ContextBound> ReadContextBound(const Field& body) {
  const auto window = body["kv_window"].Integer(0, kMaxBoundTokens);
  const auto sinks = body["kv_sinks"].Integer(0, kMaxBoundTokens);
  const auto budget = body["kv_budget"].Integer(0, kMaxBoundTokens);
  if (!window && !budget) {
    if (sinks) body["kv_sinks"].Reject("needs 'kv_window' or 'kv_budget'");
    return std::nullopt;
  }
  const ContextBound bound{
      .window_tokens = static_cast<int32_t>(window.value_or(0)),
      .sink_tokens = static_cast<int32_t>(sinks.value_or(ContextBound().sink_tokens)),
      .budget_tokens = static_cast<int32_t>(budget.value_or(0))};
  const Status valid = CheckContextBound(bound);
  if (valid) return bound;
  body["kv_budget"].Reject("cannot be met: " + valid.error().message);
  return std::nullopt;
}

void ReadLogitBias(const Field& body, int32_t vocabulary_size, GenerationOptions& options) {
  const Field field = body["logit_bias"];
  // Some clients write an empty map as an empty list.
  const Json* biases = field.Equals("[]") ? nullptr : field.Object(kMaxLogitBiases);
  if (biases == nullptr || biases->empty()) return;
  if (options.beams) {
    field.Reject("is not supported with 'use_beam_search'", ErrorCode::kUnsupported);
  }
  for (const auto& [key, bias] : biases->items()) {
    Token token = -1;
    std::from_chars(key.data(), key.data() + key.size(), token);
    if (token < 0 || token >= vocabulary_size || key != std::to_string(token)) {
      return field.Reject(
          fmt::format("must have token ids from 0 to {} as its keys", vocabulary_size - 1));
    }
    options.sampling.logit_bias.emplace_back(token, field[key].Number(-100, 100).value_or(0));
  }
}

}  // namespace

// Those that only tune one of these, such as `mirostat_tau`, do nothing alone and so pass.
const std::vector<UnsupportedField> kUnsupportedFields = {
    // OpenAI
    {"audio", {}},
    {"function_call", {R"("none")", R"("auto")"}},
    {"functions", {"[]"}},
    {"modalities", {R"(["text"])"}},
    {"suffix", {R"("")"}},
    {"verbosity", {R"("medium")"}},
    {"web_search_options", {}},
    // vLLM
    {"allowed_token_ids", {}},
    {"bad_words", {"[]"}},
    {"chat_template", {}},
    {"documents", {"[]"}},
    {"guided_choice", {}},
    {"guided_grammar", {}},
    {"guided_json", {}},
    {"guided_regex", {}},
    {"guided_whitespace_pattern", {}},
    {"include_reasoning", {"true"}},
    {"include_stop_str_in_output", {"false"}},
    {"kv_transfer_params", {"{}"}},
    {"logits_processors", {"[]"}},
    {"logprob_token_ids", {}},
    {"prompt_embeds", {}},
    {"repetition_detection", {}},
    {"return_prompt_text", {"false"}},
    {"return_token_ids", {"false"}},
    {"return_tokens_as_token_ids", {"false"}},
    {"structural_tag", {}},
    {"truncate_prompt_tokens", {}},
    {"vllm_xargs", {"{}"}},
    {"watermarking", {"false"}},
    // llama.cpp's server
    {"adaptive_target", {"-1"}},
    {"dry_multiplier", {"0"}},
    {"dynatemp_range", {"0"}},
    {"grammar", {R"("")"}},
    {"json_schema", {}},
    {"lora", {"[]"}},
    {"min_keep", {"0", "1"}},
    {"mirostat", {"0"}},
    {"n_cmpl", {"1"}},
    {"n_indent", {"0"}},
    {"n_predict", {"-1"}},
    {"n_probs", {"0"}},
    {"post_sampling_probs", {"false"}},
    {"reasoning_budget", {"-1"}},
    {"reasoning_format", {R"("auto")", R"("deepseek")"}},
    {"repeat_penalty", {"1"}},
    {"samplers", {}},
    {"t_max_predict_ms", {"0", "-1"}},
    {"tfs_z", {"1"}},
    {"thinking_budget_tokens", {"-1"}},
    {"top_n_sigma", {"-1", "0"}},
    {"typical_p", {"1"}},
    {"xtc_probability", {"0"}},
    // SGLang
    {"custom_logit_processor", {}},
    {"ebnf", {}},
    {"lora_path", {}},
    {"no_stop_trim", {"false"}},
    {"regex", {}},
    {"separate_reasoning", {"true"}},
    {"stop_regex", {"[]"}},
    // The words of other APIs, and of transformers' `generate`, for what has a field here.
    {"format", {R"("")"}},
    {"max_new_tokens", {}},
    {"min_new_tokens", {"0"}},
    {"no_repeat_ngram_size", {"0"}},
    {"num_beams", {"1"}},
    {"top_a", {"0"}},
};

void RejectFields(const Field& body, std::span<const UnsupportedField> fields) {
  for (const auto& [name, neutral_values] : fields) {
    const Field field = body[name];
    const auto has = [&](std::string_view value) { return field.Equals(value); };
    if (!field.present() || std::ranges::any_of(neutral_values, has)) continue;
    field.Reject(fmt::format("is not supported. Leave it out{}{}",
                             neutral_values.empty() ? "" : ", or set it to ",
                             fmt::join(neutral_values, " or ")),
                 ErrorCode::kUnsupported);
  }
}

PromptBuilder PromptsFor(const ServedModel& model, const std::string& tenant, const Field& body) {
  PromptBuilder prompts = model.prompts;
  // MakePrompt refuses a bound that the model cannot have, which must not pass for an overflow.
  if (const auto bound = ReadContextBound(body); bound && !prompts.model_has_state()) {
    prompts.set_max_model_len(model.engine.max_model_len(*bound));
  }
  // With prefix caching off, nothing of a prompt outlives its request.
  if (model.word_memos == nullptr) return prompts;
  return prompts.WithMemo(
      model.word_memos->Get({tenant, ReadCacheSalt(body), model.engine.ErasureEpoch(tenant)},
                            std::chrono::steady_clock::now()));
}

PromptBuilder PromptsFor(const ServedModel& model, const Call& call, const Field& body) {
  PromptBuilder prompts = PromptsFor(model, call.tenant.name, body);
  std::stop_source abandoned;
  prompts.set_stop(abandoned.get_token());
  call.responder.OnAbandoned([abandoned]() mutable { abandoned.request_stop(); });
  return prompts;
}

ApiRequest ReadSharedFields(const Field& body, int32_t default_max_tokens, int32_t max_beams,
                            const GenerationDefaults& model_defaults) {
  RejectFields(body, kUnsupportedFields);
  ApiRequest request{
      .options = {.replies_per_prompt =
                      static_cast<int32_t>(body["n"].Integer(1, kMaxRepliesPerPrompt).value_or(1)),
                  .sampling = ReadSampling(body, model_defaults.sampling),
                  .stop_strings = ReadStopStrings(body["stop"]),
                  .ignore_eos = body["ignore_eos"].Bool().value_or(false),
                  .skip_special_tokens = body["skip_special_tokens"].Bool().value_or(true),
                  .max_tokens =
                      ReadMaxTokens(body, std::min(default_max_tokens, model_defaults.max_tokens)),
                  .reasoning_budget = ReadReasoningBudget(body),
                  .cache_salt = ReadCacheSalt(body),
                  .context_bound = ReadContextBound(body),
                  .priority = ReadPriority(body)},
      .delivery = {.stream = body["stream"].Bool().value_or(false),
                   .include_usage = body["stream_options"]["include_usage"].Bool().value_or(false),
                   .retention = ReadRetention(body)}};
  request.options.beams = ReadBeams(body, request.options, max_beams);
  return request;
}

std::vector<std::string> ReadStopStrings(const Field& stop) {
  if (stop.present() && !stop.is_string() && !stop.is_array()) {
    stop.Reject("must be a string or an array of strings");
  }
  std::vector<std::string> strings;
  for (const Field& field : stop.is_string() ? std::vector{stop} : stop.Items(kMaxStopStrings)) {
    strings.push_back(field.String(kMaxStopBytes).value_or(""));
    if (strings.back().empty()) field.Reject("must not be empty");
  }
  return strings;
}

void ReadTokenRules(const Field& body, const Vocabulary& vocabulary, GenerationOptions& options) {
  ReadLogitBias(body, vocabulary.size(), options);
  if (body["stop_token_ids"].ArraySize(kMaxStopTokens) > 0) {
    options.stop_tokens = ReadTokens(body["stop_token_ids"], vocabulary);
  }
  SamplingOptions& sampling = options.sampling;
  sampling.min_tokens =
      static_cast<int32_t>(body["min_tokens"].Integer(0, options.max_tokens).value_or(0));
  if (sampling.min_tokens == 0) return;
  sampling.end_tokens = options.stop_tokens;
  for (Token token = 0; token < vocabulary.size(); ++token) {
    if (vocabulary.EndsGeneration(token)) sampling.end_tokens.push_back(token);
  }
}

std::vector<Token> ReadTokens(const Field& list, const Vocabulary& vocabulary) {
  std::vector<Token> tokens(list.ArraySize());
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] =
        static_cast<Token>(list[i].Required().Integer(0, vocabulary.size() - 1).value_or(0));
  }
  return tokens;
}

std::vector<Field> ListMessages(const Field& body) {
  std::vector<Field> messages = body["messages"].Required().Items(kMaxMessages);
  if (messages.empty()) body["messages"].Reject("must not be empty");
  return messages;
}

std::vector<Field> ListTools(const Field& body) { return body["tools"].Items(kMaxTools); }

std::optional<std::string> MediaNote(std::string_view type) {
  if (type.starts_with("input_")) type.remove_prefix(type.find('_') + 1);
  if (type.ends_with("_url")) type = type.substr(0, type.rfind('_'));
  if (type == "document") type = "file";
  if (type != "image" && type != "file" && type != "audio" && type != "video") return std::nullopt;
  return fmt::format("[The {} here was left out: this model can read only text.]", type);
}

std::string ReadPart(const Field& part, Media media) {
  const std::string type = part["type"].Required().String().value_or("");
  if (type == "text") return part["text"].Required().String().value_or("");
  if (auto note = MediaNote(type); note && media == Media::kNoted) return std::move(*note);
  part["type"].Reject("must be \"text\"; no other content is supported", ErrorCode::kUnsupported);
  return {};
}

std::string ReadText(const Field& content, Media media) {
  if (!content.present() || content.is_string()) return content.String().value_or("");
  if (!content.is_array()) content.Reject("must be a string or an array of text parts");
  std::string text;
  for (size_t i = 0, size = content.ArraySize(); i < size && content.status(); ++i) {
    if (i > 0) text += '\n';
    text += ReadPart(content[i], media);
  }
  return text;
}

// Templates put a name between quotes as it is.
std::string ReadToolName(const Field& field, std::set<std::string>& names) {
  std::string name = field.Required().String(kMaxToolNameBytes).value_or("");
  const auto needs_escape = [](unsigned char byte) {
    return byte < ' ' || byte == '"' || byte == '\\';
  };
  if (name.empty() || std::ranges::any_of(name, needs_escape)) {
    field.Reject("must be a name with no quote, backslash or control character");
  }
  if (!names.insert(name).second) field.Reject("is the name of an earlier tool");
  return name;
}

void ReadTemplateVariables(const Field& body, Json& variables) {
  const Field given = body["chat_template_kwargs"];
  if (const Json* arguments = given.Object(kMaxTemplateArguments)) {
    for (const char* key :
         {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
      if (arguments->contains(key)) given[key].Reject("belongs in the body itself");
    }
    for (const char* key : {kPrefillVariable, kContinueVariable, kEffortHintVariable}) {
      if (arguments->contains(key)) given[key].Reject("is a reserved name");
    }
    variables.update(*arguments);
  }
  // This caller's replies show control tokens, so those that it sends back may spell some.
  if (body["skip_special_tokens"].Bool() == false) variables["skip_special_tokens"] = false;
}

JsonSchema ReadSchema(const Field& schema, bool strict) {
  return {.schema = schema.Object(), .path = schema.path(), .strict = strict};
}

const Json kNoParameters = {{"type", "object"}, {"properties", Json::object()}};

Json ReadArguments(const Field& arguments) {
  if (arguments.is_object()) return *arguments.json();
  const std::string text = arguments.String().value_or("");
  if (Trim(text).empty()) return Json::object();
  Result<Json> parsed = ParseJson(text);
  return parsed && parsed->is_object() ? std::move(*parsed) : Json(text);
}

void ReadCallMode(const Field& field, ReplyDemand& demand) {
  using enum ReplyDemand::Calls;
  const std::string mode = field.String().value_or("auto");
  if (mode == "required") {
    if (demand.tools.empty()) field.Reject("needs 'tools'", ErrorCode::kUnsupported);
    demand.calls = kRequired;
  } else if (mode == "auto") {
    demand.calls = demand.tools.empty() ? kNone : kAllowed;
  } else if (mode != "none") {
    field.Reject("must be auto, none or required");
  }
}

void ForceTool(const Field& name, ReplyDemand& demand) {
  auto forced = demand.tools.extract(name.Required().String().value_or(""));
  if (!forced) name.Reject("is not the name of one of 'tools'");
  demand.tools.clear();
  demand.tools.insert(std::move(forced));
  demand.calls = ReplyDemand::Calls::kRequired;
  demand.single_call = true;
}

}  // namespace kvkeep
