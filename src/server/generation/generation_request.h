// What a client asks to have generated, in no API's words.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/context_bound.h"
#include "kvkeep/request.h"
#include "kvkeep/token.h"
#include "server/chat/beam_search.h"
#include "server/chat/reply_builder.h"

namespace kvkeep {

struct GenerationRequest {
  // These decide the answer, so the response cache's key covers each of them.
  std::vector<std::vector<Token>> prompts;
  int32_t replies_per_prompt = 1;
  ReplyOptions reply;
  std::optional<BeamOptions> beams;
  int32_t max_tokens = 0;
  std::optional<int32_t> reasoning_budget;  // In tokens.
  std::string cache_salt;
  std::optional<ContextBound> context_bound;

  std::string system_text;  // Of a chat. It shows where the next chat will part from this one.
  int32_t priority = 0;
  bool stream = false;
  bool include_usage = false;
  CacheRetention retention;

  // A prompt's choices are neighbours.
  size_t num_choices() const { return prompts.size() * replies_per_prompt; }
};

}  // namespace kvkeep
