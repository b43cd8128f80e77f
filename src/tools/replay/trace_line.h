// One line of a trace, as it stands in its file.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kvkeep/reply_ending.h"
#include "kvkeep/result.h"

namespace kvkeep {

struct TraceLine {
  struct Prompt {
    int32_t input_tokens = 0;
    int32_t output_tokens = 0;
    std::vector<uint64_t> ids;
  };

  bool from_request_log = false;
  double seconds = 0;
  std::vector<Prompt> prompts;  // None if there is nothing to replay.
  int32_t block_tokens = 0;     // 0 if the line does not say.
  int64_t block_bytes = 0;      // Likewise.
  ReplyEnding ending = ReplyEnding::kUnknown;
  int32_t priority = 0;
  std::optional<double> ttft_seconds;
};

// An error's message continues "line N ".
Result<TraceLine> ParseTraceLine(std::string_view text);

}  // namespace kvkeep
