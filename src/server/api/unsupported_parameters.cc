#include "server/api/unsupported_parameters.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string_view>
#include <vector>

namespace kvkeep {
namespace {

struct Parameter {
  std::string_view name;
  std::vector<std::string_view> neutral_values;  // As JSON. Null is always neutral.
};

// Parameters that only tune one of these, such as `mirostat_tau`, do nothing alone and so pass.
const std::vector<Parameter> kUnsupported = {
    // OpenAI
    {"audio", {}},
    {"echo", {"false"}},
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
    {"continue_final_message", {"false"}},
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
    {"min_tokens", {"0"}},
    {"prompt_embeds", {}},
    {"prompt_logprobs", {}},
    {"repetition_detection", {}},
    {"return_prompt_text", {"false"}},
    {"return_token_ids", {"false"}},
    {"return_tokens_as_token_ids", {"false"}},
    {"stop_token_ids", {"[]"}},
    {"structural_tag", {}},
    {"structured_outputs", {}},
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
    {"instructions", {}},
    {"max_new_tokens", {}},
    {"max_output_tokens", {}},
    {"min_new_tokens", {"0"}},
    {"no_repeat_ngram_size", {"0"}},
    {"num_beams", {"1"}},
    {"text", {"{}"}},
    {"top_a", {"0"}},
};

const std::vector<Parameter> kOnlyForAnthropic = {
    {"output_config", {"{}"}},
    {"output_format", {}},
    {"stop_sequences", {"[]"}},
    {"system", {R"("")"}},
};

const std::vector<Parameter> kReasoningSwitches = {
    {"enable_thinking", {}},
    {"reasoning", {"{}"}},
    {"think", {}},
    {"thinking", {}},
};

const std::vector<Parameter> kOnlyForOpenAi = {
    {"add_generation_prompt", {"true"}}, {"add_special_tokens", {"false"}}, {"logprobs", {"false"}},
    {"parallel_tool_calls", {"true"}},   {"reasoning_effort", {}},          {"top_logprobs", {"0"}},
};

const std::vector<Parameter> kOnlyForChat = {
    {"chat_template_kwargs", {"{}"}},
    {"messages", {"[]"}},
    {"reasoning_effort", {}},
    {"response_format", {R"({"type":"text"})"}},
    {"tool_choice", {R"("none")", R"("auto")"}},
    {"thinking_token_budget", {"-1"}},
    {"tools", {"[]"}},
    {"top_logprobs", {"0"}},
};

void RejectEach(const Field& body, const std::vector<Parameter>& parameters) {
  for (const auto& [name, neutral_values] : parameters) {
    const Field field = body[name];
    const auto has = [&](std::string_view value) { return field.Equals(value); };
    if (!field.present() || std::ranges::any_of(neutral_values, has)) continue;
    field.Reject(fmt::format("is not supported. Leave it out{}{}",
                             neutral_values.empty() ? "" : ", or set it to ",
                             fmt::join(neutral_values, " or ")),
                 ErrorCode::kUnsupported);
  }
}

}  // namespace

void RejectUnsupportedParameters(const Field& body) { RejectEach(body, kUnsupported); }

void RejectAnthropicParameters(const Field& body) { RejectEach(body, kOnlyForAnthropic); }

void RejectReasoningSwitches(const Field& body) { RejectEach(body, kReasoningSwitches); }

void RejectOpenAiParameters(const Field& body) { RejectEach(body, kOnlyForOpenAi); }

void RejectChatParameters(const Field& body) { RejectEach(body, kOnlyForChat); }

}  // namespace kvkeep
