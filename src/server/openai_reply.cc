#include "server/openai_reply.h"

#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/bound_fields.h"
#include "server/responses.h"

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

std::string_view FinishReasonOf(const ReplyPart& last, int32_t calls) {
  if (last.outcome->reason != FinishReason::kStop) return "length";
  return calls > 0 && last.stop_string.empty() ? "tool_calls" : "stop";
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
    for (size_t i = 0; i < choices.size(); ++i) {
      int32_t calls = 0;
      reply["choices"].push_back(Choice(i, choices[i], ReplyShape::Place::kWholeReply, calls));
    }
    return JsonResponse(reply);
  }

  std::string Events(size_t choice, const ReplyPart& part, bool first) override {
    using enum ReplyShape::Place;
    Json chunk = Envelope(shape_.chunk_object);
    if (include_usage_) chunk["usage"] = nullptr;
    chunk["choices"].push_back(
        Choice(choice, part, first ? kFirstChunk : kLaterChunk, streamed_calls_[choice]));
    return DataEvent(ToText(chunk));
  }

  std::string LastEvents(std::span<const ReplyPart> choices) const override {
    if (!include_usage_) return DataEvent("[DONE]");
    Json chunk = Envelope(shape_.chunk_object);
    chunk["usage"] = Usage(choices);
    return DataEvent(ToText(chunk)) + DataEvent("[DONE]");
  }

  std::string FailureEvents(const HttpResponse& failure) const override {
    return DataEvent(failure.body) + DataEvent("[DONE]");
  }

 private:
  Json Envelope(std::string_view object) const {
    return {{"id", id_},
            {"object", object},
            {"created", created_},
            {"model", model_name_},
            {"choices", Json::array()}};
  }

  Json Choice(size_t index, const ReplyPart& part, ReplyShape::Place place, int32_t& calls) const {
    Json choice = {{"index", index}};
    shape_.add_content(part, place, calls, choice);
    choice["logprobs"] =
        part.tokens.empty() ? Json() : shape_.format_logprobs(part.tokens, vocabulary_);
    choice["finish_reason"] = part.outcome ? Json(FinishReasonOf(part, calls)) : Json();
    return choice;
  }

  const ReplyShape shape_;
  const std::string model_name_;
  const Vocabulary& vocabulary_;
  const bool include_usage_;
  const std::string id_;
  const int64_t created_ = std::time(nullptr);
  std::vector<int32_t> streamed_calls_;  // [choice]
};

}  // namespace

double FiniteLogprob(float logprob) { return logprob > -9999 ? logprob : -9999; }

MakeReplyFormat OpenAiFormat(const ReplyShape& shape) {
  return [shape](const ServedModel& model, const GenerationRequest& request) {
    return std::make_unique<ChoicesFormat>(shape, model, request);
  };
}

}  // namespace kvkeep
