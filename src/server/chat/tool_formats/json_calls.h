// What the formats share whose calls have their arguments as a JSON object.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/tool_formats/calls_parser.h"

namespace kvkeep {

// GBNF for {"name": ..., "<arguments_key>": ...}, of any tool in `demand`. `more_members` is GBNF.
Result<std::string> JsonCallGrammar(const ReplyDemand& demand, std::string_view arguments_key,
                                    GrammarWriter& writer, std::string_view more_members = {});

// That object for one of a message's `tool_calls`, as the grammar spells it.
std::string JsonCallText(const Json& call);

// Any other member may be an argument that the model put in the wrong place.
bool HasOnlyCallMembers(const Json& call);

// An object with the tool's name and its arguments.
class JsonCall final : public CallReader {
 public:
  // Which objects are calls.
  struct Rules {
    // Null for any. Between marks, a call of an unknown tool is a call: its client can say so.
    const std::set<std::string>* tool_names = nullptr;
    // In quotes; empty for any. An object that begins otherwise is text, and need not be held back.
    std::span<const std::string_view> first_keys;
    bool (*needs_no_arguments)(const Json& call) =
        HasOnlyCallMembers;  // Asked of one that has none.
    bool has_id = false;     // After the arguments.
  };

  explicit JsonCall(const Rules& rules) : rules_(rules) {}

  bool Add(char byte, std::vector<ReplySpan>& spans) override;
  bool has_begun() const override { return is_call_; }
  bool is_whole() const override { return is_call_ && !in_arguments_; }

 private:
  void AddJson(char byte, std::vector<ReplySpan>& spans);
  bool FirstKeyRulesItOut() const;
  void TryBeginEarly(std::vector<ReplySpan>& spans);
  void TryWhole(std::vector<ReplySpan>& spans);
  bool Begin(const std::string& name, std::vector<ReplySpan>& spans);

  Rules rules_;
  JsonRepair repair_;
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

// A head that begins with the tool's name, and then the arguments.
class NamedJsonCall final : public CallReader {
 public:
  // The name is all of the head, or what comes before `name_end`.
  NamedJsonCall(std::string_view head_end, std::string_view name_end)
      : head_end_(head_end), name_end_(name_end) {}
  explicit NamedJsonCall(std::string_view head_end) : NamedJsonCall(head_end, head_end) {}

  bool Add(char byte, std::vector<ReplySpan>& spans) override;
  bool has_begun() const override { return has_begun_; }
  bool is_whole() const override { return repair_.is_whole(); }

 private:
  const std::string_view head_end_;
  const std::string_view name_end_;
  std::string head_;
  JsonRepair repair_;
  bool has_begun_ = false;
};

}  // namespace kvkeep
