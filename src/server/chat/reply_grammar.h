// The grammar of a whole reply: its reasoning, its text or JSON, and its calls.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "kvkeep/result.h"
#include "server/chat/reply_syntax.h"
#include "server/grammar/schema_grammar.h"

namespace kvkeep {

// What a client asks of a reply. It borrows its schemas.
struct ReplyDemand {
  enum class Calls { kNone, kAllowed, kRequired };

  Calls calls = Calls::kNone;
  std::map<std::string, JsonSchema> tools;  // The parameters of those that may be called.
  bool single_call = false;
  std::optional<JsonSchema> json;  // What the text must be.
  bool only_these_tools = false;   // The prompt offers others too.

  // Otherwise the model is left to write as it will.
  bool NeedsGrammar() const;
};

struct Grammar {
  std::string gbnf;
  bool is_slow = false;  // libllama can take milliseconds over a single token.
};

// With Calls::kNone, a syntax that has a tool format keeps the model from calling.
Result<Grammar> ReplyGrammar(const ReplySyntax& syntax, const ReplyDemand& demand);

}  // namespace kvkeep
