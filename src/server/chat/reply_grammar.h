// The grammar of a whole reply: its reasoning, its text or JSON, and its calls.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "server/chat/reply_syntax.h"
#include "server/grammar/gbnf.h"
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

// Collects the rules of one reply's grammar, whose schemas share one set of limits. Each method
// returns GBNF that can stand in a sequence.
class GrammarWriter {
 public:
  std::string Rule(const std::string& body) { return gbnf_.Rule(body); }
  // One of the keys, and then its term.
  std::string OneOf(const std::map<std::string, std::string>& terms_by_text);
  // Any text without `mark`, whose first character occurs in it only once.
  std::string TextWithout(std::string_view mark);
  // A JSON value.
  Result<std::string> Value(const JsonSchema& schema);
  // A JSON object. Past the limits, a schema that is not strict is followed only in outline.
  Result<std::string> Arguments(const JsonSchema& parameters);

  Grammar Finish(std::string_view root);

 private:
  Gbnf gbnf_{"r"};
  SchemaGrammar schemas_{"s"};
  SchemaGrammar outlines_{"o"};  // With limits of their own, since the others' are spent.
  int64_t width_ = 0;            // Of the widest OneOf.
};

// With Calls::kNone, a syntax that has a tool format keeps the model from calling.
Result<Grammar> ReplyGrammar(const ReplySyntax& syntax, const ReplyDemand& demand);

}  // namespace kvkeep
