// Server-sent events, from bytes that may be split anywhere. One parser a stream; not thread-safe.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

struct SseEvent {
  std::string type;  // Empty unless the event names one.
  std::string data;

  bool operator==(const SseEvent&) const = default;
};

class SseParser {
 public:
  static constexpr size_t kMaxEventBytes = size_t{1} << 20;

  // The events that `bytes` complete. Fails, for good, on one of more than kMaxEventBytes.
  Result<std::vector<SseEvent>> Feed(std::string_view bytes);

 private:
  void EndLine(std::vector<SseEvent>& events);

  std::string line_;
  SseEvent event_;  // Each line of its data so far ends in a line feed.
  bool is_first_line_ = true;
  bool follows_carriage_return_ = false;
};

}  // namespace kvkeep
