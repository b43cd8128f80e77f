// Parts a reply's leading reasoning from the answer that follows. The result does not depend on how
// the text was split. It takes out only the marks, and the line breaks that templates write around
// them.
#pragma once

#include <string>
#include <string_view>

#include "server/chat/reply_syntax.h"

namespace kvkeep {

class ReasoningParser {
 public:
  struct Parts {
    std::string reasoning;
    std::string answer;
  };

  explicit ReasoningParser(ReplySyntax::Reasoning reasoning);

  // `text` is valid UTF-8. Returns what has become certain.
  Parts Append(std::string_view text);

  // Takes the last text, and also returns all that was held back.
  Parts Finish(std::string_view text);

  bool is_open() const { return state_ == State::kInside; }

 private:
  enum class State { kBefore, kInside, kAfter, kAnswer };

  void Add(char byte, Parts& parts);
  void AddInside(char byte, Parts& parts);
  std::string TakeHeld();

  State state_ = State::kAnswer;
  std::string space_;  // Held back, until it is known whether a mark follows.
  std::string mark_;   // What may be the start of one, after `space_`.
  bool has_reasoning_ = false;
};

}  // namespace kvkeep
