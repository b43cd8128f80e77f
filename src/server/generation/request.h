// What a client asks for, in no API's words. A request has three forms on its way to the engine:
//
//   ApiRequest        what an API's folder parses from a body
//   TokenizedRequest  the same with its prompt, from MakePrompt (prompt.h)
//   Submission        the same under its tenant's limits (submission.h)
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kvkeep/request.h"
#include "lib/json/json.h"
#include "server/chat/beam_search.h"
#include "server/chat/reply_grammar.h"
#include "server/llama/sampler.h"

namespace kvkeep {

struct ChatMessage {
  struct ToolCall {
    std::string id;
    std::string name;
    Json arguments;  // An object, or the text of what a model wrote in place of one.
  };

  std::string role;  // system, user, assistant or tool.
  std::string content;
  std::optional<std::string> name;
  std::optional<std::string> reasoning;
  std::optional<std::string> tool_call_id;  // Of the call whose result this is.
  std::vector<ToolCall> tool_calls;
};

// A place in the content of a chat's message. It counts from the end, since a first line may go.
struct TextPosition {
  size_t message = 0;
  size_t bytes_after = 0;  // More than there are is the start.
};

// The same chat gives the same prompt whichever API it came by, so the APIs share a cache.
struct Chat {
  std::vector<ChatMessage> messages;
  std::vector<Json> tools;  // As transformers gives them to a template, which prints them whole.
  Json variables;           // The template's others, such as `add_generation_prompt`.
  std::string prefill;      // The start of the reply, which ends the prompt.
  bool continues_last_message = false;  // The prompt ends with that one's text.
  ReplyDemand demand;                   // It borrows its schemas from the body.
  // Retention covers only so many of the messages, and the tools.
  size_t retained_messages = SIZE_MAX;
  std::vector<TextPosition> breakpoints;  // Where its client says that later chats will part.
};

using TextOrTokens = std::variant<std::string, std::vector<Token>>;

// Every field is a part of the response cache's key. The priority is, so that nobody joins a
// generation that will make it wait longer.
struct GenerationOptions {
  bool only_warms() const { return max_tokens == 0 && !echo; }
  // The most that any token of the prompt is reported with. Nothing if none is scored.
  std::optional<int32_t> prompt_alternatives() const {
    return std::max(echo_logprobs, prompt_logprobs);
  }

  int32_t replies_per_prompt = 1;
  SamplingOptions sampling;
  std::vector<std::string> stop_strings;
  std::vector<Token> stop_tokens;
  bool ignore_eos = false;
  bool skip_special_tokens = true;
  int32_t max_tokens = 0;                   // 0 asks only that the prompt be computed.
  std::optional<int32_t> reasoning_budget;  // In tokens.
  std::string cache_salt;
  std::optional<ContextBound> context_bound;  // In place of the server's.
  int32_t priority = 0;
  std::optional<BeamOptions> beams;
  bool echo = false;  // A reply begins with its prompt, or with the message that it continues.
  // Alternatives to each token of the prompt: with its echo, and in a list apart from the reply.
  std::optional<int32_t> echo_logprobs;
  std::optional<int32_t> prompt_logprobs;
};

// How the answer is sent and what stays cached after it: the only part of a request that the
// response cache's key leaves out. Nothing here may change a token.
struct DeliveryOptions {
  bool stream = false;
  bool include_usage = false;
  CacheRetention retention;
  std::string system_text;  // Set with the prompt. The next chat is likely to part after it.
  std::vector<int32_t> resume_points;  // Set with a chat's prompt, if the model has state.
};

struct ApiRequest {
  std::variant<std::vector<TextOrTokens>, Chat> input;
  bool add_special_tokens = false;  // Such as BOS.
  GenerationOptions options;
  DeliveryOptions delivery;
  ReplyDemand demand;  // For prompts. A chat has its own.
};

struct TokenizedRequest {
  std::vector<std::vector<Token>> prompts;
  std::vector<std::string> echoes;  // [prompt] Only with `echo`.
  std::shared_ptr<const ReplySyntax> syntax = std::make_shared<ReplySyntax>();  // Never null.
  std::optional<Grammar> grammar;
  GenerationOptions options;
  DeliveryOptions delivery;

  // A prompt's choices are neighbours.
  size_t num_choices() const { return prompts.size() * options.replies_per_prompt; }
};

}  // namespace kvkeep
