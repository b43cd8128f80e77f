#include "server/api/openai/openai_reply.h"

#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/bound_fields.h"

namespace kvkeep {
namespace {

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

class ChoicesFormat final : public ReplyFormat {
 public:
  ChoicesFormat(const ReplyShape& shape, const ServedModel& model, const GenerationRequest& request)
      : shape_(shape),
        model_name_(model.name),
        vocabulary_(model.vocabulary),
        include_usage_(request.include_usage),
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
    text += "]}";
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
    text += '}';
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
  const std::string id_;
  const int64_t created_ = std::time(nullptr);
  std::vector<CallsSent> streamed_calls_;  // [choice]
};

}  // namespace

double FiniteLogprob(float logprob) { return logprob > -9999 ? logprob : -9999; }

MakeReplyFormat OpenAiFormat(const ReplyShape& shape) {
  return [shape](const ServedModel& model, const GenerationRequest& request) {
    return std::make_unique<ChoicesFormat>(shape, model, request);
  };
}

}  // namespace kvkeep
