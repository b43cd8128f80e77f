#include "tools/lint/segments.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "lib/base/strings.h"
#include "tools/lint/body.h"

namespace kvkeep::lint {
namespace {

constexpr std::string_view kWhiteSpace = " \t\r\n";
constexpr size_t kLongestUncutBytes = 256;
constexpr uint64_t kWordsPerCut = 12;

size_t SkipWhiteSpace(std::string_view text, size_t from) {
  return std::min(text.find_first_not_of(kWhiteSpace, from), text.size());
}

size_t SentenceEnd(std::string_view text, size_t begin) {
  for (size_t i = SkipWhiteSpace(text, begin) + 1; i < text.size(); ++i) {
    const bool after_stop = std::string_view(".!?").find(text[i - 1]) != std::string_view::npos;
    if (text[i] == '\n' || (text[i] == ' ' && after_stop)) return SkipWhiteSpace(text, i);
  }
  return text.size();
}

// A long sentence is cut after words that their hashes pick, so that a change in one place moves
// no cut elsewhere.
size_t ClauseEnd(std::string_view sentence, size_t begin) {
  while (begin < sentence.size()) {
    const size_t last = std::min(sentence.find_first_of(" ,", begin), sentence.size() - 1);
    const uint64_t hash = Chain(0, sentence.substr(begin, last - begin));
    begin = SkipWhiteSpace(sentence, last + 1);
    if ((hash >> 32) % kWordsPerCut == 0) break;
  }
  return begin;
}

class Segmenter {
 public:
  explicit Segmenter(uint64_t scope) : scope_(scope) {}

  void AddText(Json& value, Source source) {
    if (!value.is_string()) return;
    source.text = &value.get_ref<std::string&>();
    source.name = Chain(source.name, source.role == Source::Role::kTool ? "" : source.field);
    const std::string_view text = *source.text;
    for (size_t begin = 0; begin < text.size();) {
      const size_t sentence_end = SentenceEnd(text, begin);
      const bool is_long = sentence_end - begin > kLongestUncutBytes;
      while (begin < sentence_end) {
        const size_t end = is_long ? ClauseEnd(text.substr(0, sentence_end), begin) : sentence_end;
        found_.segments.push_back({found_.sources.size(), begin, end,
                                   Chain(scope_, Trim(text.substr(begin, end - begin)))});
        begin = end;
      }
    }
    found_.sources.push_back(std::move(source));
  }

  // A string, or parts.
  void AddContent(Json& content, const Source& source) {
    AddText(content, source);
    for (size_t i = 0; content.is_array() && i < content.size(); ++i) {
      Source part = source;
      part.field += fmt::format("[{}].text", i);
      if (content[i].contains("text")) {
        AddText(content[i]["text"], std::move(part));
      } else {
        AddWhole(content[i], std::move(part));
      }
    }
  }

  void AddMessage(Json& message, const char* key, size_t index) {
    using enum Source::Role;
    const Source::Role turn = IsReply(message) ? kAssistant : kOther;
    const Source source{.field = fmt::format("{}[{}].content", key, index),
                        .role = IsInstruction(message) ? kInstruction : turn,
                        .message = index};
    if (message.contains("content")) AddContent(message["content"], source);
    if (message.contains("call_id")) AddWhole(message, source);
    if (const Json& calls = Member(message, "tool_calls"); !calls.empty()) AddWhole(calls, source);
  }

  void AddTool(Json& tool, size_t index) {
    Json& function = FunctionOf(tool);
    const bool wrapped = &function != &tool;
    const Source source{
        .field = fmt::format("tools[{}]{}.description", index, wrapped ? ".function" : ""),
        .name = HashOf(Member(function, "name")),
        .role = Source::Role::kTool};
    if (function.contains("description")) AddText(function["description"], source);
    AddWhole(Member(function, function.contains("input_schema") ? "input_schema" : "parameters"),
             source);
  }

  Segmented Finish() { return std::move(found_); }

 private:
  void AddWhole(const Json& value, Source source) {
    const uint64_t hash = Chain(Chain(scope_, source.name), HashOf(value));
    found_.segments.push_back({found_.sources.size(), 0, ToText(value).size(), hash});
    found_.sources.push_back(std::move(source));
  }

  const uint64_t scope_;
  Segmented found_;
};

}  // namespace

Segmented SplitIntoSegments(Json& body, uint64_t scope) {
  Segmenter segmenter(scope);
  if (!Member(body, "prompt").is_null()) {
    segmenter.AddText(body["prompt"], {.field = "prompt"});
    return segmenter.Finish();
  }
  for (const char* name : {"system", "instructions"}) {
    if (!body.contains(name)) continue;
    segmenter.AddContent(body[name], {.field = name, .role = Source::Role::kInstruction});
  }
  const char* key = TurnsKey(body);
  const size_t turns = Member(body, key).is_array() ? body[key].size() : 0;
  size_t next = 0;
  for (; next < turns && IsInstruction(body[key][next]); ++next) {
    segmenter.AddMessage(body[key][next], key, next);
  }
  for (size_t i = 0, size = Member(body, "tools").size(); i < size; ++i) {
    segmenter.AddTool(body["tools"][i], i);
  }
  for (; next < turns; ++next) segmenter.AddMessage(body[key][next], key, next);
  if (Member(body, key).is_string()) segmenter.AddText(body[key], {.field = key});
  return segmenter.Finish();
}

}  // namespace kvkeep::lint
