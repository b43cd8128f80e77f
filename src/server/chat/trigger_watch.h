// Looks for the triggers of a lazy grammar in a reply, outside its reasoning. It borrows the
// syntax.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/chat/reasoning_format.h"
#include "server/chat/reply_grammar.h"

namespace kvkeep {

class TriggerWatch {
 public:
  struct Match {
    const Trigger* trigger;
    size_t end;  // In the piece.
  };

  TriggerWatch(const ReplySyntax& syntax, Grammar grammar);

  // The first trigger that the reply would have, if it went on with `piece`.
  std::optional<Match> Find(std::string_view piece) const;
  // It does go on with a piece in which none was found.
  void Add(std::string_view piece);

  // A whole grammar, for `head` and then what follows the trigger.
  std::string GbnfAfter(std::string_view head, const Trigger& trigger) const;

 private:
  const Grammar grammar_;
  const std::unique_ptr<ReasoningParser> reasoning_;
  size_t longest_trigger_bytes_ = 0;
  std::string tail_;  // The end of the reply, in which a trigger may have begun.
  // The answer less its leading white space, for as long as it is shorter than a trigger.
  std::optional<std::string> start_ = "";
};

}  // namespace kvkeep
