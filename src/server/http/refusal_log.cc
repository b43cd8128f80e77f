#include "server/http/refusal_log.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <string_view>

namespace kvkeep {
namespace {

constexpr size_t kMaxLoggedFieldBytes = 128;

// Below these keys the caller chooses the names, which are a part of its prompt.
std::string_view WithoutCallersNames(std::string_view field) {
  for (const std::string_view key :
       {"parameters.", "schema.", "json.", "kwargs.", "logit_bias.", "metadata."}) {
    const size_t at = field.find(key);
    if (at != std::string_view::npos) field = field.substr(0, at + key.size() - 1);
  }
  return field.substr(0, kMaxLoggedFieldBytes);
}

std::string_view KindOfRefusal(ErrorCode code) {
  if (code == ErrorCode::kContextLengthExceeded) return "is too long for the context";
  return code == ErrorCode::kUnsupported ? "is not supported" : "is not valid";
}

}  // namespace

std::optional<std::string> RefusalLog::LineFor(const Error& error, Instant now) {
  const std::scoped_lock lock(mutex_);
  if (now >= minute_end_) {
    minute_end_ = now + std::chrono::minutes(1);
    lines_ = 0;
  }
  if (lines_ == kLinesPerMinute) {
    ++skipped_;
    return std::nullopt;
  }
  const std::string subject =
      error.field.empty() ? "the body" : fmt::format("{:?}", WithoutCallersNames(error.field));
  std::string line = fmt::format("{} got 400: {} {}", route_, subject, KindOfRefusal(error.code));
  if (skipped_ > 0) line += fmt::format(" ({} before it were not logged)", skipped_);
  skipped_ = 0;
  if (++lines_ == kLinesPerMinute) line += " (no more are logged this minute)";
  return line;
}

}  // namespace kvkeep
