// What OpenAI's replies have in common: usage, and the envelope around choices.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "lib/json/json.h"
#include "server/chat/reply_builder.h"
#include "server/generation/reply_format.h"

namespace kvkeep {

// JSON has no infinity, so an impossible token gets -9999, as it does from OpenAI.
double FiniteLogprob(float logprob);

// How one of OpenAI's routes words its replies.
struct ReplyShape {
  enum class Place { kWholeReply, kFirstChunk, kLaterChunk };

  std::string_view id_prefix;
  std::string_view whole_object;
  std::string_view chunk_object;
  // `calls` counts the choice's tool calls so far.
  void (*add_content)(const ReplyPart& part, Place place, int32_t& calls, Json& choice);
  // The arrays of a choice's `logprobs`, each of which has an entry for each token.
  struct Column {
    std::string_view key;
    Json (*format)(const ScoredToken& token, const Vocabulary& vocabulary);
  };
  std::span<const Column> logprobs;
};

MakeReplyFormat OpenAiFormat(const ReplyShape& shape);

}  // namespace kvkeep
