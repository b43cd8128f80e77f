#include "server/openai_reply.h"

#include <fmt/format.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "server/bound_fields.h"
#include "server/request_record.h"

namespace kvkeep {
namespace {

Json NullIfEmpty(std::string_view text) { return text.empty() ? Json() : Json(text); }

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

std::string_view ErrorType(int status) {
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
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

HttpResponse JsonResponse(const Json& body) {
  return {.content_type = "application/json", .body = ToText(body)};
}

HttpResponse ErrorResponse(int status, std::string_view message, std::string_view param,
                           std::string_view code) {
  HttpResponse response = JsonResponse({{"error",
                                         {{"message", message},
                                          {"type", ErrorType(status)},
                                          {"param", NullIfEmpty(param)},
                                          {"code", NullIfEmpty(code)}}}});
  response.status = status;
  if (status == 429 || status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse ErrorResponse(const Error& error) {
  const auto as = [&](int status, std::string_view code = {}) {
    return ErrorResponse(status, error.message, error.field, code);
  };
  switch (error.code) {
    case ErrorCode::kInvalidArgument:
      return as(400);
    case ErrorCode::kContextLengthExceeded:
      return as(400, "context_length_exceeded");
    case ErrorCode::kUnsupported:
      return as(400, "unsupported_parameter");
    case ErrorCode::kOverloaded:
      return as(429);
    case ErrorCode::kUnavailable:
      return as(503);
    case ErrorCode::kIo:
    case ErrorCode::kInternal:
      break;
  }
  return as(500);
}

double FiniteLogprob(float logprob) { return logprob > -9999 ? logprob : -9999; }

HttpResponse FailureResponse(const Outcome& outcome) {
  const std::string_view code = NameOf(outcome.reason);
  switch (outcome.reason) {
    case FinishReason::kQueueFull:
      return ErrorResponse(429, "The server is overloaded: its queue is full.", {}, code);
    case FinishReason::kQueueTimeout:
      return ErrorResponse(429, "The server is overloaded: the request waited too long.", {}, code);
    case FinishReason::kFailed:
      return ErrorResponse(500, "The model failed: " + outcome.error);
    default:
      return ErrorResponse(503, "The server is stopping.");
  }
}

std::string RandomId(std::string_view prefix) {
  thread_local std::random_device device;
  return fmt::format("{}{:08x}{:08x}{:08x}{:08x}", prefix, device(), device(), device(), device());
}

MakeReplyFormat OpenAiFormat(const ReplyShape& shape) {
  return [shape](const ServedModel& model, const GenerationRequest& request) {
    return std::make_unique<ChoicesFormat>(shape, model, request);
  };
}

}  // namespace kvkeep
