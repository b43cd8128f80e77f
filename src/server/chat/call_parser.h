// Reads the JSON object of one tool call as it is generated, so that its arguments can be passed on
// before they end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "server/chat/reply_span.h"
#include "server/chat/reply_syntax.h"
#include "server/text/json_repair.h"

namespace kvkeep {

// Follows the strings and brackets of JSON, valid or not.
class JsonNesting {
 public:
  void Add(char byte);

  int32_t depth() const { return depth_; }
  bool in_string() const { return in_string_; }

 private:
  int32_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

// It borrows the syntax.
class CallParser {
 public:
  explicit CallParser(const ReplySyntax& syntax) : syntax_(syntax) {}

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

  const ReplySyntax& syntax_;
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

}  // namespace kvkeep
