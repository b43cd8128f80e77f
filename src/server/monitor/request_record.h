// What is known of a request that has ended: counts and times, and none of its text.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/request.h"
#include "lib/base/instant.h"

namespace kvkeep {

struct RequestRecord {
  // A prompt with its first choice, once that is completed.
  struct Prompt {
    int32_t prompt_tokens = 0;
    int32_t completion_tokens = 0;
    std::vector<uint64_t> block_ids;
  };

  std::string id;
  std::string route;
  std::string tenant;
  int32_t priority = 0;
  bool from_response_cache = false;

  // Of each choice if all were completed; otherwise the one reason why not.
  std::vector<FinishReason> reasons;
  bool ends_in_call = false;  // Of the first choice.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  std::map<std::string, int64_t> restored_tokens;  // By tier. Other cached tokens were in the pool.
  int64_t completion_tokens = 0;
  int64_t preemptions = 0;
  std::vector<Prompt> prompts;  // Only for the request log.

  // Since the request was received.
  std::optional<Seconds> admitted_after;
  std::optional<Seconds> first_token_after;
  Seconds ended_after{0};
};

inline bool IsComplete(FinishReason reason) {
  return reason == FinishReason::kStop || reason == FinishReason::kLength;
}

// In vLLM's words, where it has them.
inline std::string_view NameOf(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return "stop";
    case FinishReason::kLength:
      return "length";
    case FinishReason::kCancelled:
      return "abort";
    case FinishReason::kQueueFull:
      return "queue_full";
    case FinishReason::kQueueTimeout:
      return "queue_timeout";
    case FinishReason::kFailed:
      break;
  }
  return "error";
}

}  // namespace kvkeep
