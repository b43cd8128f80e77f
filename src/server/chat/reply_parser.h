// Parts a reply's text into reasoning, text and calls. The result does not depend on how the text
// was split. What looked like a call and is not one stays text. Stop strings end anything but
// the reasoning. Use it from one thread at a time.
//
// It takes out only the marks and the white space that templates write around them, so a reply that
// is sent back is rendered as it was generated.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/reasoning_format.h"
#include "server/chat/reply_syntax.h"
#include "server/chat/tool_formats/tool_format.h"
#include "server/text/stop_strings.h"

namespace kvkeep {

class ReplyParser {
 public:
  // It borrows the syntax.
  explicit ReplyParser(const ReplySyntax& syntax, StopStrings stops = {});

  // `text` is valid UTF-8. Returns what has become certain.
  std::vector<ReplySpan> Append(std::string_view text);

  // A control token that the client does not get, and that a stop string may name.
  std::vector<ReplySpan> AppendHidden(std::string_view piece);

  // Takes the last text, and also returns all that was held back. An unfinished call stays one only
  // in a reply that is `cut_short`, whose client is told so.
  std::vector<ReplySpan> Finish(std::string_view text, bool cut_short = false);

  void set_stops_enabled(bool enabled) { stops_.set_enabled(enabled); }

  bool is_reasoning() const { return reasoning_->is_open(); }
  const std::string& stop_string() const { return stops_.stop_string(); }

  // The one call that is allowed has been made.
  bool complete() const { return answer_->stop() == AnswerParser::Stop::kComplete; }
  bool too_deep() const { return answer_->stop() == AnswerParser::Stop::kTooDeep; }

 private:
  void PassOn();

  // The text passes through these in turn.
  std::unique_ptr<ReasoningParser> reasoning_;
  StopMatcher stops_;
  std::unique_ptr<AnswerParser> answer_;
  // What comes once a call has begun waits for the end, so as not to come between the call's parts.
  std::string late_reasoning_;
};

}  // namespace kvkeep
