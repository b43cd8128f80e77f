// Reads one streamed reply of the OpenAI API, chat or plain, and notes when its tokens came.
// Time is an argument. Not thread-safe.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/bench/run.h"
#include "tools/client/http_client.h"
#include "tools/client/sse_parser.h"

namespace kvkeep::bench {

struct Failure {
  std::string cause;    // One of those that docs/internals/bench.md lists.
  std::string message;  // May be the server's words, of any length.
};

struct Reply {
  std::string text;                      // Without the reasoning.
  std::optional<double> first_token_ms;  // Present unless it failed.
  std::vector<float> gaps_ms;
  Usage usage;
  std::optional<Failure> failure;
};

// Why an exchange brought no whole 200 reply, if it did not. `body` may be cut short.
std::optional<Failure> HttpFailure(const HttpOutcome& outcome, std::string_view body);

class ReplyReader {
 public:
  // Returns whether to read on.
  bool Feed(int status, std::string_view bytes, double now_ms);

  std::optional<double> first_token_ms() const { return reply_.first_token_ms; }

  Reply Finish(const HttpOutcome& outcome) &&;

 private:
  void ReadEvent(const SseEvent& event, double now_ms);
  void ReadChoice(const nlohmann::json& choice, double now_ms);
  std::optional<Failure> FindFailure(const HttpOutcome& outcome) const;

  SseParser parser_;
  Reply reply_;
  std::string head_;  // The start of the body, to explain one that is no stream.
  size_t num_bytes_ = 0;
  bool has_events_ = false;
  double last_token_ms_ = 0;
  std::optional<double> finished_ms_;  // Of the finish reason, or else of `[DONE]`.
};

}  // namespace kvkeep::bench
