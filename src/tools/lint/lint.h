// Finds the layouts in a log of requests that waste a prefix cache. See
// docs/internals/cache-misses.md.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/api/any_request.h"
#include "server/chat/prompt_builder.h"

namespace kvkeep::lint {

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;

  int64_t missed_tokens() const { return prompt_tokens - cached_tokens; }
  double hit_rate() const { return static_cast<double>(cached_tokens) / prompt_tokens; }
};

enum class Kind { kTimestamp, kId, kVariableText, kRetrievedText, kToolOrder, kRewrittenHistory };

struct Finding {
  Kind kind = Kind::kVariableText;
  int64_t requests = 0;
  // Of the first request that has it.
  int64_t line = 0;
  std::string field;
  std::optional<int64_t> character;
  std::string excerpt;

  int64_t tokens_lost = 0;  // That it would still cost if every other finding were fixed.
  Usage if_fixed;           // With the others left as they are.
};

struct Skipped {
  int64_t line = 0;
  Error error;
};

struct Results {
  int64_t requests = 0;  // Without those that were skipped.
  Usage as_sent;
  Usage with_replies;  // If the assistant's turns are the same server's replies.
  Usage if_fixed;
  std::vector<Finding> findings;  // The costliest first.
  // The server would refuse these.
  int64_t skipped = 0;
  std::optional<Skipped> first_skipped;

  bool caching_helps() const;
};

// Fails only if prompts cannot be made at all, or if a model with recurrent layers could not have
// such blocks.
Result<Results> Lint(std::span<const FiledRequest> log, const PromptBuilder& prompts,
                     int32_t block_tokens);

std::string RenderText(const Results& results);
std::string ToJson(const Results& results);

}  // namespace kvkeep::lint
