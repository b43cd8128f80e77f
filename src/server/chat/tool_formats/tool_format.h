// How a family of models writes tool calls. All that is known of a format is in one file of this
// folder, behind ToolFormat. To add one, write that file, and list it here and in ToolFormats().
// Most are a MarkedFormat (marked_format.h): some marks, around calls that are JSON (json_calls.h)
// or tags (tagged_calls.h).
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

// Parts an answer, which is a reply less its reasoning, into spans. This class takes it all for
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
  virtual bool has_opened_call() const { return false; }

 protected:
  virtual void Add(char byte);

  const ReplySyntax& syntax_;
  std::vector<ReplySpan> spans_;
  JsonNesting text_nesting_;  // Followed only if the text must be JSON.
  Stop stop_ = Stop::kNone;
};

// The parts of a chat that a template never reads.
struct TemplateGaps {
  bool tools = false;
  bool calls = false;
};

// Stateless, so thread-safe. There is one object of each, which lives as long as the program.
class ToolFormat {
 public:
  virtual ~ToolFormat() = default;

  // For --tool-call-parser: vLLM's name, if it has the format.
  virtual std::string_view name() const = 0;
  virtual std::string_view alias() const { return name(); }

  // Whether a chat template writes its calls in this format.
  virtual bool Detect(std::string_view template_source) const = 0;

  // Whether the format has a mark of this spelling. The parser gets it even if it is a control
  // token, and a user's text that spells it stays text.
  virtual bool IsMark(std::string_view piece) const = 0;

  // Writes into a chat's messages what the template would not.
  virtual void PrepareChat(Json& /*variables*/, const TemplateGaps& /*gaps*/) const {}

  // Brings the variables of a chat that a template refused within what this format's templates
  // take.
  virtual void AdaptChat(Json& /*variables*/) const {}

  // For the syntax, if the parser cannot tell an argument's type by its spelling.
  virtual std::vector<ArgumentType> ArgumentTypes(const ReplyDemand& /*demand*/) const {
    return {};
  }

  // It borrows the syntax.
  virtual std::unique_ptr<AnswerParser> NewParser(const ReplySyntax& syntax) const = 0;

  // GBNF for any text in which the parser finds no call.
  virtual std::string TextGrammar(GrammarWriter& writer) const = 0;

  // GBNF for the calls that `demand` allows, one at least. `text` is TextGrammar's result if such
  // text may come first, and otherwise empty.
  virtual Result<std::string> CallsGrammar(const ReplyDemand& demand, const std::string& text,
                                           GrammarWriter& writer) const = 0;

  // The ways in which a call begins, for a lazy grammar.
  virtual Result<std::vector<Trigger>> Triggers(const ReplyDemand& demand,
                                                GrammarWriter& writer) const = 0;
};

inline bool Mentions(std::string_view template_source, std::string_view text) {
  return template_source.find(text) != std::string_view::npos;
}

const ToolFormat& DeepSeekV3Format();
const ToolFormat& DeepSeekV31Format();
const ToolFormat& GenericFormat();
const ToolFormat& Glm45Format();
const ToolFormat& Glm47Format();
const ToolFormat& HarmonyFormat();
const ToolFormat& HermesFormat();
const ToolFormat& Lfm2Format();
const ToolFormat& Llama3JsonFormat();
const ToolFormat& MistralFormat();
const ToolFormat& MistralListFormat();
const ToolFormat& Qwen3XmlFormat();

// Every format. A template is of the first one that detects it, and the last detects any.
std::span<const ToolFormat* const> ToolFormats();

// Whether any format sets off calls or reasoning with this. In a reply that is sent back, it is a
// token.
bool IsReplyMark(std::string_view spelling);

}  // namespace kvkeep
