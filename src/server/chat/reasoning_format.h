// How a family of models sets its reasoning apart from its answer.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/json/json.h"
#include "server/chat/reply_grammar.h"
#include "server/chat/reply_syntax.h"

namespace kvkeep {

// Parts a reply into spans of reasoning and of text, which is the answer with its calls. It sees
// one byte at a time, so no result can depend on how the reply was split into tokens.
class ReasoningParser {
 public:
  virtual ~ReasoningParser() = default;

  void Append(std::string_view text) {
    for (const char byte : text) Add(byte);
  }
  // Emits all that was held back.
  virtual void Flush() = 0;

  std::vector<ReplySpan> TakeSpans() { return std::exchange(spans_, {}); }
  virtual bool is_open() const = 0;

 protected:
  virtual void Add(char byte) = 0;

  std::vector<ReplySpan> spans_;
};

// Stateless, so thread-safe. There is one object of each, which lives as long as the program.
class ReasoningFormat {
 public:
  virtual ~ReasoningFormat() = default;

  virtual bool Detect(std::string_view template_source) const = 0;

  // The parser gets a mark even if it is a control token.
  virtual bool IsMark(std::string_view piece) const = 0;
  // Whether its marks also begin and end turns, so that no caller's text may hold one.
  virtual bool MarksTurns() const { return false; }

  // Puts a message's `reasoning_content` where this format's templates look for it.
  virtual void PrepareMessage(Json& /*message*/) const {}

  // How a reply to this rendered prompt begins.
  virtual ReplySyntax::Reasoning After(std::string_view prompt) const = 0;
  // The same, if the prompt breaks off in an assistant's message, whose content so far is `begun`.
  virtual ReplySyntax::Reasoning AfterBegun(std::string_view prompt,
                                            std::string_view begun) const = 0;

  // The text that ends reasoning which is over its budget.
  virtual std::string End(const ReplySyntax& syntax) const = 0;

  // It borrows the syntax.
  virtual std::unique_ptr<ReasoningParser> NewParser(const ReplySyntax& syntax) const = 0;

  // GBNF for the reasoning of a reply that may have some, and then for what comes ahead of an
  // answer that is not a call.
  virtual std::string ReasoningGrammar(const ReplySyntax& syntax, GrammarWriter& writer) const = 0;
  virtual std::string AnswerHeadGrammar() const { return ""; }
};

const ReasoningFormat& MistralThinkTags();
const ReasoningFormat& HarmonyChannels();

// Every format. A template is of the first one that detects it.
std::span<const ReasoningFormat* const> ReasoningFormats();

}  // namespace kvkeep
