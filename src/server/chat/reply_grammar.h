// The grammar of a whole reply: its reasoning, its text or JSON, and its calls.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "server/chat/reply_syntax.h"
#include "server/grammar/gbnf.h"
#include "server/grammar/schema_grammar.h"
#include "server/grammar/text_grammar.h"

namespace kvkeep {

// What a client asks of a reply. It borrows its schemas.
struct ReplyDemand {
  enum class Calls { kNone, kAllowed, kRequired };

  Calls calls = Calls::kNone;
  std::map<std::string, JsonSchema> tools;  // The parameters of those that may be called.
  bool single_call = false;
  std::optional<JsonSchema> json;          // What the text must be.
  bool only_these_tools = false;           // The prompt offers others too.
  std::optional<TextForm> text;            // In place of `json`.
  std::shared_ptr<const Json> own_schema;  // Which `json` borrows, if the body has only its text.

  // Otherwise the model writes as it will until it begins a call, and nothing is promised.
  bool NeedsGrammar() const;
};

// Text that shows a call to have begun.
struct Trigger {
  std::string text;
  std::string rest;    // GBNF for all of the reply that follows it.
  bool leads = false;  // It counts only at the start of the answer.
};

struct Grammar {
  std::string gbnf;
  bool is_slow = false;  // libllama can take milliseconds over a single token.
  // With any, the grammar is lazy: it has no root, and the reply is free until it has one of these.
  std::vector<Trigger> triggers;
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
  Result<std::string> Text(const TextForm& form);
  // A JSON value.
  Result<std::string> Value(const JsonSchema& schema);
  // A JSON object. Past the limits, a schema that is not strict is followed only in outline.
  Result<std::string> Arguments(const JsonSchema& parameters);
  // One argument's value. Past the limits, one that is not strict is held only to its `types`.
  Result<std::string> Argument(const JsonSchema& schema, JsonTypes types);

  // With no root, it is for triggers.
  Grammar Finish(std::string_view root = {});

 private:
  Gbnf gbnf_{"r"};
  SchemaGrammar schemas_{"s"};
  SchemaGrammar outlines_{"o"};  // With limits of their own, since the others' are spent.
  SchemaGrammar types_{"t"};     // Too few to reach a limit.
  // What has been written, since most arguments are alike.
  std::map<std::string, std::string> rules_by_schema_;
  std::map<JsonTypes, std::string> rules_by_types_;
  std::map<std::string, std::string, std::less<>> texts_by_mark_;
  int64_t width_ = 0;  // Of the widest OneOf.
};

// With Calls::kNone, a syntax that has a tool format keeps the model from calling. The grammar
// is lazy unless the demand needs one. To come within `max_bytes`, it passes over the schemas that
// it was not asked to follow, but it may still be larger.
Result<Grammar> ReplyGrammar(const ReplySyntax& syntax, const ReplyDemand& demand,
                             size_t max_bytes = SIZE_MAX);

}  // namespace kvkeep
