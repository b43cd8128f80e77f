// The course of an answer through its calls, which is the same in every format.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/tool_formats/tool_format.h"

namespace kvkeep {

// What goes on for longer with no end in sight is not the name of a tool or of an argument.
inline constexpr size_t kMaxCallNameBytes = 512;

// Reads one call as it is generated, so that its arguments can be sent, as JSON, before they end.
class CallReader {
 public:
  virtual ~CallReader() = default;

  // Returns false, and does not take the byte, if the call is over or is seen to be none.
  virtual bool Add(char byte, std::vector<ReplySpan>& spans) = 0;

  virtual bool has_begun() const = 0;  // Spans of it have been given.
  virtual bool is_whole() const = 0;
  const JsonNesting& nesting() const { return nesting_; }

 protected:
  // Gives more of the arguments, and follows their nesting.
  void EmitArguments(std::string_view json, std::vector<ReplySpan>& spans);

  JsonNesting nesting_;
};

// A format adds how calls are found among the text. What looked like a call and is not one becomes
// text, with all that was held back before it.
class CallsParser : public AnswerParser {
 public:
  using AnswerParser::AnswerParser;

  void Finish(bool cut_short) final;
  bool has_opened_call() const final { return call_ != nullptr || has_call_ || !written_.empty(); }

 protected:
  // At the start of the answer, or after a call.
  virtual void AddBeforeText(char byte) = 0;
  // Unless this is overridden, no call can follow text.
  virtual void AddToText(char byte) { AnswerParser::Add(byte); }

  // Holds the byte back and returns true if it is white space, or a separator after a call.
  bool HoldSpace(char byte, std::string_view separators);
  void DropHeld();
  void RereadAsText();
  // The next byte is its first, but for `lead`, which the model may leave out.
  void OpenCall(std::unique_ptr<CallReader> call, std::string_view lead = {});
  bool has_call() const { return has_call_; }

  std::string space_;  // Held back, until it is known whether a mark follows.
  std::string mark_;   // What may be the start of one, after `space_`.

 private:
  void Add(char byte) final;
  bool AddToCall(char byte);
  void GiveUpCall();

  std::unique_ptr<CallReader> call_;  // While one is being read.
  std::string_view lead_;             // What is still to come of it.
  std::string written_;               // All that the model wrote for that call.
  bool in_text_ = false;
  bool has_call_ = false;
};

}  // namespace kvkeep
