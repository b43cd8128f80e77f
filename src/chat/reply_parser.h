// Parts a reply's text into reasoning, text and calls. The result does not depend on how the text
// was split. What looked like a call and is not one stays text. Use it from one thread at a time.
//
// It takes out only the marks and the white space that templates write around them, so a reply that
// is sent back is rendered as it was generated.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/call_parser.h"
#include "chat/reply_span.h"
#include "chat/reply_syntax.h"

namespace kvkeep {

class ReplyParser {
 public:
  // It borrows the syntax.
  explicit ReplyParser(const ReplySyntax& syntax);

  // `text` is valid UTF-8. Returns what has become certain.
  std::vector<ReplySpan> Append(std::string_view text);

  // Takes the last text, and also returns all that was held back.
  std::vector<ReplySpan> Finish(std::string_view text);

  // The one call that is allowed has been made.
  bool complete() const { return state_ == State::kComplete; }
  bool too_deep() const { return state_ == State::kTooDeep; }

 private:
  enum class State {
    kBeforeReasoning,
    kReasoning,
    kAfterReasoning,
    kBeforeText,  // Or after a call.
    kText,
    kPlainText,  // No call can follow.
    kCall,
    kComplete,
    kTooDeep,
  };

  void Add(char byte);
  void AddBeforeReasoning(char byte);
  void AddToReasoning(char byte);
  void AddBeforeText(char byte);
  void AddToText(char byte);
  void AddToPlainText(char byte);
  void AddToCall(char byte);

  void OpenCall();
  void GiveUpCall();
  // Reads what was held back again, in another state.
  void Reread(State state);
  // The first byte of what may have been a mark is not one.
  void ReleaseOne(ReplySpan::Kind kind);
  void Enter(State state);
  State TextState() const;

  const ReplySyntax& syntax_;
  State state_;
  std::string space_;  // Held back, until it is known whether a mark follows.
  std::string mark_;   // What may be the start of one, after `space_`.
  std::optional<CallParser> call_;
  JsonNesting text_nesting_;
  bool has_reasoning_ = false;
  bool has_call_ = false;
  std::vector<ReplySpan> spans_;
};

}  // namespace kvkeep
