// A format whose calls follow a mark, which may come anywhere in an answer. Its layout gives both
// the parser and the grammar, so that they agree.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/tool_formats/calls_parser.h"

namespace kvkeep {

// As templates write it, which is how the grammar has it. The parser takes any white space.
//
//   a list:     TEXT gap open first CALL next CALL next CALL close
//   otherwise:  TEXT gap open first CALL close next open first CALL close
struct CallLayout {
  std::string_view gap;  // Line breaks.
  std::string_view open;
  std::string_view first;
  std::string_view next;
  std::string_view close;
  // In a list, the end of `next` that shows another call to follow. Empty if it is no list.
  std::string_view again;
  // The marks that `next` and `close` have besides. A model may leave any of them out.
  std::array<std::string_view, 3> ends;
  // Some templates also write a line break before the first call or after the last.
  bool has_loose_line_breaks = false;
  bool has_loose_space = false;  // After `open`.
  // The spellings that a vocabulary may have as tokens of their own.
  std::vector<std::string_view> tokens;
};

class MarkedFormat : public ToolFormat {
 public:
  explicit MarkedFormat(CallLayout layout) : layout_(std::move(layout)) {}

  bool IsMark(std::string_view piece) const override;
  std::unique_ptr<AnswerParser> NewParser(const ReplySyntax& syntax) const override;
  std::string TextGrammar(GrammarWriter& writer) const override;
  Result<std::string> CallsGrammar(const ReplyDemand& demand, const std::string& text,
                                   GrammarWriter& writer) const override;
  Result<std::vector<Trigger>> Triggers(const ReplyDemand& demand,
                                        GrammarWriter& writer) const override;

  const CallLayout& layout() const { return layout_; }

  // It borrows the syntax.
  virtual std::unique_ptr<CallReader> NewReader(const ReplySyntax& syntax) const = 0;

 protected:
  // GBNF for one CALL, of any tool in `demand`.
  virtual Result<std::string> CallGrammar(const ReplyDemand& demand,
                                          GrammarWriter& writer) const = 0;

  // For a template that does not read `tool_calls`: moves each message's into its text, as the
  // model writes them. `call_text` gives a CALL.
  void WriteCallsAsText(Json& variables, std::string (*call_text)(const Json& call)) const;

 private:
  Result<std::string> GrammarAfterOpen(const ReplyDemand& demand, GrammarWriter& writer) const;

  const CallLayout layout_;
};

// For a template that does not read `tools`: takes them away, and ends the chat's first system
// message with `text`, which is about them.
void ReplaceToolsWith(std::string_view text, Json& variables);

// For each of the `tool_calls` of each message.
void ForEachOldCall(Json& variables, void (*change)(Json& call));

// For a template that cannot do without a description and parameters for each tool.
void FillInTools(Json& variables);

}  // namespace kvkeep
