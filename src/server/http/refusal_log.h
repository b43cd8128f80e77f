// Tells the operator of one route's 400s, which an agent may hide from its user. A line has the
// route and the field, and never the error's message, which may quote a prompt. Thread-safe.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "kvkeep/result.h"
#include "lib/base/instant.h"

namespace kvkeep {

class RefusalLog {
 public:
  static constexpr int32_t kLinesPerMinute = 10;

  explicit RefusalLog(std::string route) : route_(std::move(route)) {}

  // The line to write, or nothing if the minute has had its share. The next line counts those.
  std::optional<std::string> LineFor(const Error& error, Instant now);

 private:
  const std::string route_;

  std::mutex mutex_;
  Instant minute_end_ = Instant::min();
  int32_t lines_ = 0;  // In this minute.
  int64_t skipped_ = 0;
};

}  // namespace kvkeep
