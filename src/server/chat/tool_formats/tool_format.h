// How a family of models writes tool calls. All that is known of a format is in one file of this
// folder, behind ToolFormat. To add one, write that file, and list it here and in ToolFormats().
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/chat/reply_grammar.h"
#include "server/chat/reply_syntax.h"
#include "server/text/json_repair.h"

namespace kvkeep {

// Parts an answer, which is a reply less its <think> block, into spans. This class takes it all for
// text, and a format's parser overrides that. It sees one byte at a time, so no result can depend
// on how the answer was split into tokens. It borrows the syntax.
class AnswerParser {
 public:
  // Why the rest of the answer is ignored.
  enum class Stop { kNone, kComplete, kTooDeep };

  explicit AnswerParser(const ReplySyntax& syntax) : syntax_(syntax) {}
  virtual ~AnswerParser() = default;

  void Append(std::string_view text);
  // Emits all that was held back. An unfinished call may stay one only if `cut_short`.
  virtual void Finish(bool /*cut_short*/) {}

  void Emit(ReplySpan::Kind kind, std::string_view text) { AppendSpan(spans_, kind, text); }
  std::vector<ReplySpan> TakeSpans() { return std::exchange(spans_, {}); }
  Stop stop() const { return stop_; }

 protected:
  virtual void Add(char byte);

  const ReplySyntax& syntax_;
  std::vector<ReplySpan> spans_;
  JsonNesting text_nesting_;  // Followed only if the text must be JSON.
  Stop stop_ = Stop::kNone;
};

// Stateless, so thread-safe. There is one object of each, which lives as long as the program.
class ToolFormat {
 public:
  virtual ~ToolFormat() = default;

  // For --tool-call-parser: vLLM's name, if it has the format.
  virtual std::string_view name() const = 0;

  // Whether a chat template writes its calls in this format.
  virtual bool Detect(std::string_view template_source) const = 0;

  // Whether the format has a mark of this spelling. The parser gets it even if it is a control
  // token, and a user's text that spells it stays text.
  virtual bool IsMark(std::string_view piece) const = 0;

  // Brings the variables of a chat that a template refused within what this format's templates
  // take.
  virtual void AdaptChat(Json& variables) const = 0;

  // It borrows the syntax.
  virtual std::unique_ptr<AnswerParser> NewParser(const ReplySyntax& syntax) const = 0;

  // GBNF for any text in which the parser finds no call.
  virtual std::string TextGrammar(GrammarWriter& writer) const = 0;

  // GBNF for the calls that `demand` allows, one at least. `text` is TextGrammar's result if such
  // text may come first, and otherwise empty.
  virtual Result<std::string> CallsGrammar(const ReplyDemand& demand, const std::string& text,
                                           GrammarWriter& writer) const = 0;
};

const ToolFormat& HermesFormat();
const ToolFormat& Llama3JsonFormat();

// Every format. A template is of the first one that detects it.
std::span<const ToolFormat* const> ToolFormats();

}  // namespace kvkeep
