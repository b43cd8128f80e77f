#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <span>
#include <string>
#include <utility>

#include "server/api/openai/openai.h"
#include "server/chat/scored_prompt.h"
#include "server/text/utf8.h"

namespace kvkeep::openai {
namespace {

// How one of the two routes words its replies.
struct ReplyShape {
  enum class Place { kWholeReply, kFirstChunk, kLaterChunk };

  std::string_view id_prefix;
  std::string_view whole_object;
  std::string_view chunk_object;
  // `calls` counts the choice's tool calls so far.
  void (*add_content)(const ReplyPart& part, Place place, int32_t& calls, Json& choice);
  // The arrays of a choice's `logprobs`, each of which has an entry for each token.
  struct Column {
    std::string_view key;
    Json (*format)(const ScoredToken& token, const Vocabulary& vocabulary);
  };
  std::span<const Column> logprobs;
  bool has_one_prompt;  // Then `prompt_logprobs` is the reply's, and not each choice's.
};

void AddCalls(const ReplyPart& part, bool whole, int32_t& calls, Json& message) {
  for (const auto& [kind, text] : part.spans) {
    if (kind == ReplySpan::Kind::kCall) {
      Json call = {{"id", RandomId("call_")},
                   {"type", "function"},
                   {"function", {{"name", text}, {"arguments", ""}}}};
      if (!whole) call["index"] = calls;
      message["tool_calls"].push_back(std::move(call));
      ++calls;
    } else if (kind == ReplySpan::Kind::kArguments) {
      Json& listed = message["tool_calls"];
      // In a stream, the call may have begun in an earlier chunk.
      if (listed.empty()) listed.push_back(Json{{"index", calls - 1}});
      listed.back()["function"]["arguments"] = text;
    }
  }
}

void AddMessage(const ReplyPart& part, ReplyShape::Place place, int32_t& calls, Json& choice) {
  const bool whole = place == ReplyShape::Place::kWholeReply;
  Json& message = choice[whole ? "message" : "delta"];
  if (place != ReplyShape::Place::kLaterChunk) message["role"] = "assistant";
  const std::string text = part.Joined(ReplySpan::Kind::kText);
  const std::string reasoning = part.Joined(ReplySpan::Kind::kReasoning);
  message["content"] = text;
  if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  AddCalls(part, whole, calls, message);
  if (text.empty() && message.contains("tool_calls")) message["content"] = nullptr;
}

Json FormatToken(const TokenLogprob& scored, const Vocabulary& vocabulary) {
  const std::string piece = vocabulary.Piece(scored.token);
  return {{"token", piece},
          {"logprob", scored.logprob},
          {"bytes", std::vector<uint8_t>(piece.begin(), piece.end())}};
}

Json FormatChatLogprobs(const ScoredToken& token, const Vocabulary& vocabulary) {
  Json entry = FormatToken(token.sample.chosen, vocabulary);
  Json& top = entry["top_logprobs"] = Json::array();
  for (const TokenLogprob& other : token.sample.top) top.push_back(FormatToken(other, vocabulary));
  return entry;
}

constexpr std::array<ReplyShape::Column, 1> kChatLogprobs = {{{"content", FormatChatLogprobs}}};
constexpr ReplyShape kChatShape{"chatcmpl-", "chat.completion", "chat.completion.chunk",
                                AddMessage,  kChatLogprobs,     true};

void AddText(const ReplyPart& part, ReplyShape::Place /*place*/, int32_t& /*calls*/, Json& choice) {
  choice["text"] = part.Joined(ReplySpan::Kind::kText);
}

// Alternatives are keyed by text, so parts of characters are spelt as OpenAI does, to stay
// distinct.
std::string TokenText(const Vocabulary& vocabulary, Token token) {
  std::string piece = vocabulary.Piece(token);
  if (ToValidUtf8(piece) == piece) return piece;
  const std::vector<uint8_t> bytes(piece.begin(), piece.end());
  return fmt::format("bytes:\\x{:02x}", fmt::join(bytes, "\\x"));
}

Json FormatAlternatives(const ScoredToken& token, const Vocabulary& vocabulary) {
  Json top;
  if (std::isnan(token.sample.chosen.logprob)) return top;  // JSON has null for the NaN too.
  const auto add = [&](const TokenLogprob& scored) {
    top.emplace(TokenText(vocabulary, scored.token), scored.logprob);
  };
  std::ranges::for_each(token.sample.top, add);
  add(token.sample.chosen);
  return top;
}

constexpr std::array<ReplyShape::Column, 4> kCompletionLogprobs = {{
    {"text_offset",
     [](const ScoredToken& token, const Vocabulary&) { return Json(token.text_offset); }},
    {"token_logprobs",
     [](const ScoredToken& token, const Vocabulary&) { return Json(token.sample.chosen.logprob); }},
    {"tokens",
     [](const ScoredToken& token, const Vocabulary& vocabulary) {
       return Json(TokenText(vocabulary, token.sample.chosen.token));
     }},
    {"top_logprobs", FormatAlternatives},
}};
constexpr ReplyShape kCompletionShape{"cmpl-", "text_completion",   "text_completion",
                                      AddText, kCompletionLogprobs, false};

// vLLM's form: by token id, the prompt's own token and then the likeliest.
Json FormatPromptToken(const ScoredPrompt& prompt, size_t position, int32_t alternatives,
                       const Vocabulary& vocabulary) {
  const Sample sample = prompt.At(position, alternatives);
  Json entry;
  const auto add = [&](const TokenLogprob& scored, int32_t rank) {
    entry[std::to_string(scored.token)] = {{"logprob", scored.logprob},
                                           {"rank", rank},
                                           {"decoded_token", TokenText(vocabulary, scored.token)}};
  };
  add(sample.chosen, prompt.RankAt(position));
  int32_t rank = 0;
  for (const TokenLogprob& other : sample.top) add(other, ++rank);
  return entry;
}

Json Usage(std::span<const ReplyPart> choices) {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  for (const ReplyPart& choice : choices) {
    prompt += choice.outcome->prompt_tokens;
    cached += choice.outcome->cached_tokens;
    completion += choice.outcome->completion_tokens;
  }
  Json usage = {{"prompt_tokens", prompt},
                {"completion_tokens", completion},
                {"total_tokens", prompt + completion},
                {"prompt_tokens_details", {{"cached_tokens", cached}}}};
  AddDroppedTokens(choices, usage);
  return usage;
}

std::string DataEvent(std::string_view data) { return fmt::format("data: {}\n\n", data); }

// What a stream has told of one choice's tool calls.
struct CallsSent {
  int32_t count = 0;
  bool any_broken = false;
};

std::string_view FinishReasonOf(const ReplyPart& last, const CallsSent& calls) {
  if (last.outcome->reason != FinishReason::kStop || calls.any_broken) return "length";
  return calls.count > 0 && last.stop_string.empty() ? "tool_calls" : "stop";
}

// The text of an object that has members, up to the value of one more.
std::string OpenAt(const Json& object, std::string_view key) {
  std::string text = ToText(object);
  text.back() = ',';
  return fmt::format("{}\"{}\":", text, key);
}

// Replies are joined as text, a choice at a time, so that no tree of a whole reply is ever built.
class ChoicesFormat final : public ReplyFormat {
 public:
  ChoicesFormat(const ReplyShape& shape, const ServedModel& model, const TokenizedRequest& request)
      : shape_(shape),
        model_name_(model.name),
        vocabulary_(model.vocabulary),
        include_usage_(request.delivery.include_usage),
        prompt_logprobs_(request.options.prompt_logprobs.value_or(0)),
        id_(RandomId(shape.id_prefix)),
        streamed_calls_(request.num_choices()) {}

  const std::string& id() const override { return id_; }

  HttpResponse Whole(std::span<const ReplyPart> choices) const override {
    Json reply = Envelope(shape_.whole_object);
    reply["usage"] = Usage(choices);
    std::string text = OpenAt(reply, "choices") + '[';
    for (size_t i = 0; i < choices.size(); ++i) {
      CallsSent calls;
      if (i > 0) text += ',';
      WriteChoice(i, choices[i], ReplyShape::Place::kWholeReply, calls, text);
    }
    text += ']';
    if (shape_.has_one_prompt) WritePromptLogprobs(choices.front(), text);
    text += '}';
    return {.content_type = "application/json", .body = std::move(text)};
  }

  std::string Events(size_t choice, const ReplyPart& part, bool first) override {
    using enum ReplyShape::Place;
    Json chunk = Envelope(shape_.chunk_object);
    if (include_usage_) chunk["usage"] = nullptr;
    std::string text = OpenAt(chunk, "choices") + '[';
    WriteChoice(choice, part, first ? kFirstChunk : kLaterChunk, streamed_calls_[choice], text);
    return DataEvent(text += "]}");
  }

  std::string LastEvents(std::span<const ReplyPart> choices) const override {
    if (!include_usage_) return DataEvent("[DONE]");
    Json chunk = Envelope(shape_.chunk_object);
    chunk["choices"] = Json::array();
    chunk["usage"] = Usage(choices);
    return DataEvent(ToText(chunk)) + DataEvent("[DONE]");
  }

  std::string FailureEvents(const HttpResponse& failure) const override {
    return DataEvent(failure.body) + DataEvent("[DONE]");
  }

 private:
  Json Envelope(std::string_view object) const {
    return {{"id", id_}, {"object", object}, {"created", created_}, {"model", model_name_}};
  }

  void WriteChoice(size_t index, const ReplyPart& part, ReplyShape::Place place, CallsSent& calls,
                   std::string& text) const {
    Json choice = {{"index", index}};
    shape_.add_content(part, place, calls.count, choice);
    calls.any_broken |=
        std::ranges::count(part.spans, ReplySpan::Kind::kRetraction, &ReplySpan::kind) > 0;
    choice["finish_reason"] = part.outcome ? Json(FinishReasonOf(part, calls)) : Json();
    text += OpenAt(choice, "logprobs");
    WriteLogprobs(part.tokens, text);
    if (!shape_.has_one_prompt) WritePromptLogprobs(part, text);
    text += '}';
  }

  // As one more member, if the part has them.
  void WritePromptLogprobs(const ReplyPart& part, std::string& text) const {
    if (!part.prompt_scores) return;
    text += R"(,"prompt_logprobs":[null)";
    for (size_t position = 1; position < part.prompt_scores->tokens().size(); ++position) {
      text += ',' + ToText(FormatPromptToken(*part.prompt_scores, position, prompt_logprobs_,
                                             vocabulary_));
    }
    text += ']';
  }

  // A token at a time, since a tree of them all would take ten times the memory of its text.
  void WriteLogprobs(std::span<const ScoredToken> tokens, std::string& text) const {
    if (tokens.empty()) return void(text += "null");
    char before_key = '{';
    for (const auto& [key, format] : shape_.logprobs) {
      text += fmt::format("{}\"{}\":", std::exchange(before_key, ','), key);
      char before_entry = '[';
      for (const ScoredToken& token : tokens) {
        text += std::exchange(before_entry, ',') + ToText(format(token, vocabulary_));
      }
      text += ']';
    }
    text += '}';
  }

  const ReplyShape shape_;
  const std::string model_name_;
  const Vocabulary& vocabulary_;
  const bool include_usage_;
  const int32_t prompt_logprobs_;
  const std::string id_;
  const int64_t created_ = std::time(nullptr);
  std::vector<CallsSent> streamed_calls_;  // [choice]
};

}  // namespace

std::unique_ptr<ReplyFormat> ChatFormat(const ServedModel& model, const TokenizedRequest& request) {
  return std::make_unique<ChoicesFormat>(kChatShape, model, request);
}

std::unique_ptr<ReplyFormat> CompletionFormat(const ServedModel& model,
                                              const TokenizedRequest& request) {
  return std::make_unique<ChoicesFormat>(kCompletionShape, model, request);
}

}  // namespace kvkeep::openai
