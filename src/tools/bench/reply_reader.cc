#include "tools/bench/reply_reader.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace kvkeep::bench {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxHeadBytes = size_t{64} << 10;
constexpr size_t kMaxReplyBytes = size_t{256} << 20;

// Null where `object` is no object or lacks the key.
const Json& Member(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

std::string_view TextOf(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>() : std::string_view();
}

void ReadCount(const Json& value, std::optional<int64_t>& count) {
  if (value.is_number() && value >= 0 && value <= INT32_MAX) count = value.get<int64_t>();
}

// Servers nest the message in several ways, and proxies send no JSON at all.
std::string ErrorMessage(std::string_view body) {
  const Json json = Json::parse(body, nullptr, /*allow_exceptions=*/false);
  const Json& error = Member(json, "error");
  for (const Json* message :
       {&Member(error, "message"), &error, &Member(json, "message"), &Member(json, "detail")}) {
    if (!TextOf(*message).empty()) return std::string(TextOf(*message));
  }
  return std::string(body);
}

}  // namespace

std::optional<Failure> HttpFailure(const HttpOutcome& outcome, std::string_view body) {
  if (outcome.status != 0 && outcome.status != 200) {
    return Failure{fmt::format("http_{}", outcome.status), ErrorMessage(body)};
  }
  switch (outcome.end) {
    case HttpEnd::kComplete:
      return std::nullopt;
    case HttpEnd::kNoConnection:
      return Failure{"no_connection", outcome.message};
    case HttpEnd::kTimeout:
      return Failure{"timeout", outcome.message};
    case HttpEnd::kBroken:
      return Failure{"broken_stream", outcome.message};
    case HttpEnd::kAbandoned:
      break;
  }
  return Failure{"malformed_reply", "the reply is too large"};
}

bool ReplyReader::Feed(int status, std::string_view bytes, double now_ms) {
  if (!has_events_) head_ += bytes.substr(0, kMaxHeadBytes - head_.size());
  num_bytes_ += bytes.size();
  if (status != 200) return num_bytes_ < kMaxHeadBytes;
  const Result<std::vector<SseEvent>> events = parser_.Feed(bytes);
  if (!events) return false;
  for (const SseEvent& event : *events) {
    if (!reply_.failure && !event.data.empty()) ReadEvent(event, now_ms);
  }
  return !reply_.failure && num_bytes_ <= kMaxReplyBytes;
}

void ReplyReader::ReadEvent(const SseEvent& event, double now_ms) {
  has_events_ = true;
  if (event.data.starts_with("[DONE]")) {
    finished_ms_ = finished_ms_.value_or(now_ms);
    return;
  }
  const Json chunk = Json::parse(event.data, nullptr, /*allow_exceptions=*/false);
  if (event.type == "error" || !Member(chunk, "error").is_null() ||
      TextOf(Member(chunk, "object")) == "error") {
    reply_.failure = {"stream_error", ErrorMessage(event.data)};
    return;
  }
  if (!chunk.is_object()) {
    // Events with a type of their own, such as pings, need not be JSON.
    if (event.type.empty()) reply_.failure = {"malformed_reply", "not a chunk: " + event.data};
    return;
  }
  const Json& choices = Member(chunk, "choices");
  if (choices.is_array() && !choices.empty()) ReadChoice(choices.front(), now_ms);
  const Json& usage = Member(chunk, "usage");
  ReadCount(Member(usage, "prompt_tokens"), reply_.usage.prompt_tokens);
  ReadCount(Member(usage, "completion_tokens"), reply_.usage.output_tokens);
  ReadCount(Member(Member(usage, "prompt_tokens_details"), "cached_tokens"),
            reply_.usage.cached_tokens);
}

void ReplyReader::ReadChoice(const Json& choice, double now_ms) {
  const Json& delta = Member(choice, "delta");
  const std::string_view text =
      TextOf(delta.is_object() ? Member(delta, "content") : Member(choice, "text"));
  reply_.text += text;
  // A chunk with only a role is no token, but reasoning and a tool call are.
  if (!text.empty() || !TextOf(Member(delta, "reasoning_content")).empty() ||
      !TextOf(Member(delta, "reasoning")).empty() || !Member(delta, "tool_calls").empty()) {
    if (reply_.first_token_ms) {
      reply_.gaps_ms.push_back(static_cast<float>(now_ms - last_token_ms_));
    } else {
      reply_.first_token_ms = now_ms;
    }
    last_token_ms_ = now_ms;
  }
  const std::string_view reason = TextOf(Member(choice, "finish_reason"));
  if (!reason.empty()) finished_ms_ = now_ms;
  if (reason == "error" || reason == "abort") {
    reply_.failure = {"stream_error", fmt::format("the finish reason is \"{}\"", reason)};
  }
}

// The most basic cause that applies.
std::optional<Failure> ReplyReader::FindFailure(const HttpOutcome& outcome) const {
  if (std::optional<Failure> failure = HttpFailure(outcome, head_)) return failure;
  if (!has_events_) return Failure{"malformed_reply", "not an event stream: " + head_};
  if (!finished_ms_) return Failure{"broken_stream", "the stream ended before the reply did"};
  if (!reply_.first_token_ms) return Failure{"empty_reply", "the reply has no tokens"};
  return std::nullopt;
}

Reply ReplyReader::Finish(const HttpOutcome& outcome) && {
  // Special tokens and parts of a character have no text, and a short reply may have no others.
  if (!reply_.first_token_ms && reply_.usage.output_tokens > 0)
    reply_.first_token_ms = finished_ms_;
  if (!reply_.failure) reply_.failure = FindFailure(outcome);
  return std::move(reply_);
}

}  // namespace kvkeep::bench
