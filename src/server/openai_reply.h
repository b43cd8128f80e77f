// What OpenAI's replies have in common: errors, usage, and the envelope around choices.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "chat/reply_builder.h"
#include "json/json.h"
#include "kvkeep/result.h"
#include "server/http.h"
#include "server/reply_format.h"

namespace kvkeep {

HttpResponse JsonResponse(const Json& body);

// An empty `param` or `code` is sent as null.
HttpResponse ErrorResponse(int status, std::string_view message, std::string_view param = {},
                           std::string_view code = {});
HttpResponse ErrorResponse(const Error& error);
// For a request that was not completed.
HttpResponse FailureResponse(const Outcome& outcome);

std::string RandomId(std::string_view prefix);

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
  Json (*format_logprobs)(std::span<const ScoredToken> tokens, const Vocabulary& vocabulary);
};

MakeReplyFormat OpenAiFormat(const ReplyShape& shape);

}  // namespace kvkeep
