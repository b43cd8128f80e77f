// Parts a reply's text into reasoning, text and calls. The result does not depend on how the text
// was split. What looked like a call and is not one stays text. Stop strings end anything but
// the reasoning. Use it from one thread at a time.
//
// It takes out only the marks and the white space that templates write around them, so a reply that
// is sent back is rendered as it was generated.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/call_parser.h"
#include "server/chat/reasoning_parser.h"
#include "server/chat/reply_span.h"
#include "server/chat/reply_syntax.h"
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

  bool is_reasoning() const { return reasoning_.is_open(); }
  const std::string& stop_string() const { return stops_.stop_string(); }

  // The one call that is allowed has been made.
  bool complete() const { return state_ == State::kComplete; }
  bool too_deep() const { return state_ == State::kTooDeep; }

 private:
  enum class State {
    kBeforeText,  // Or after a call.
    kText,
    kPlainText,  // No call can follow.
    kCall,
    kComplete,
    kTooDeep,
  };

  void AddParts(const ReasoningParser::Parts& parts);
  void AddAnswer(std::string_view text);
  void Add(char byte);
  void AddBeforeText(char byte);
  void AddToText(char byte);
  void AddToPlainText(char byte);
  void AddToCall(char byte);

  void OpenCall();
  void GiveUpCall();
  // Reads what was held back again, in another state.
  void Reread(State state);
  void Enter(State state);
  State TextState() const;

  const ReplySyntax& syntax_;
  ReasoningParser reasoning_;
  StopMatcher stops_;
  State state_ = State::kBeforeText;
  std::string space_;  // Held back, until it is known whether a mark follows.
  std::string mark_;   // What may be the start of one, after `space_`.
  std::optional<CallParser> call_;
  JsonNesting text_nesting_;
  bool has_call_ = false;
  std::vector<ReplySpan> spans_;
};

}  // namespace kvkeep
