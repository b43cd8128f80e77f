// What the formats share whose call is a JSON object with a tool's name and its arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/tool_formats/tool_format.h"

namespace kvkeep {

// False for a template with no tools, and for one that puts XML between the same marks.
bool MayWriteJsonCalls(std::string_view template_source);

// GBNF for {"name": ..., "<arguments_key>": ...}, of any tool in `demand`.
Result<std::string> JsonCallGrammar(const ReplyDemand& demand, std::string_view arguments_key,
                                    GrammarWriter& writer);

// Reads one object as it is generated, so that a call's arguments can be sent before they end.
class JsonCall {
 public:
  // Which objects are calls.
  struct Rules {
    const std::set<std::string>* tool_names = nullptr;  // Null for any name.
    // In quotes; empty for any. An object that begins otherwise is text, and need not be held back.
    std::span<const std::string_view> first_keys;
    bool (*needs_no_arguments)(const Json& call) = nullptr;  // Asked of one that has none.
  };

  explicit JsonCall(const Rules& rules) : rules_(rules) {}

  // Returns false, and does not take the byte, if the object is over or is seen to be no call.
  bool Add(char byte, std::vector<ReplySpan>& spans);

  bool has_begun() const { return is_call_; }  // Spans of it have been given.
  bool is_whole() const { return is_call_ && !in_arguments_; }
  const JsonNesting& nesting() const { return nesting_; }

  // All that it has taken.
  const std::string& written() const { return written_; }

 private:
  void AddJson(char byte, std::vector<ReplySpan>& spans);
  bool FirstKeyRulesItOut() const;
  void TryBeginEarly(std::vector<ReplySpan>& spans);
  void TryWhole(std::vector<ReplySpan>& spans);
  bool Begin(const std::string& name, std::vector<ReplySpan>& spans);

  Rules rules_;
  std::string written_;
  JsonRepair repair_;
  JsonNesting nesting_;
  std::string held_;  // The repaired text, until it is known to be a call.
  int32_t strings_ = 0;
  // The first value in `held_` that is itself an object or an array.
  size_t nested_begin_ = 0;
  size_t nested_end_ = 0;
  bool nested_is_arguments_ = false;
  bool is_call_ = false;
  bool in_arguments_ = false;
  bool has_argument_ = false;
  bool closed_ = false;
};

// Follows an answer through its calls. A format adds how they are found among the text. What looked
// like a call and is not one becomes text, with all that was held back before it.
class JsonCallsParser : public AnswerParser {
 public:
  JsonCallsParser(const ReplySyntax& syntax, const JsonCall::Rules& rules)
      : AnswerParser(syntax), rules_(rules) {}

  void Finish(bool cut_short) final;

 protected:
  // At the start of the answer, or after a call.
  virtual void AddBeforeText(char byte) = 0;
  // Unless this is overridden, no call can follow text.
  virtual void AddToText(char byte) { AnswerParser::Add(byte); }

  // Holds the byte back and returns true if it is white space, or a separator after a call.
  bool HoldSpace(char byte, std::string_view separators);
  void DropHeld();
  void RereadAsText();
  void OpenCall();  // The next byte is its first.
  bool has_call() const { return has_call_; }

  std::string space_;  // Held back, until it is known whether a mark follows.
  std::string mark_;   // What may be the start of one, after `space_`.

 private:
  void Add(char byte) final;
  void GiveUpCall();

  const JsonCall::Rules rules_;
  std::optional<JsonCall> call_;  // While one is being read.
  bool in_text_ = false;
  bool has_call_ = false;
};

}  // namespace kvkeep
