// Finds the part of a request that a token of its prompt came from. A template may do anything with
// a message, so this looks for the request's texts in the prompt's. An API's folder
// says which texts those are, in the order in which templates usually write them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/field.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

struct PromptLocation {
  // Such as `messages[2].content`. Nothing after the last of the request's texts.
  std::optional<std::string> field;
  std::optional<int32_t> message;
  // Within the field's text. Nothing in a tool, or in what the template writes ahead of the text.
  std::optional<int64_t> character;
  std::string excerpt;  // A little of the prompt from the token on, as valid UTF-8.
};

class PromptMap {
 public:
  // It borrows nothing, here or below.
  PromptMap(const Vocabulary& vocabulary, std::span<const Token> prompt);

  // Each is sought after the last that was found. What is no string is passed over.
  void AddText(const Field& text, std::optional<int32_t> message);
  void AddTool(const Field& tool_or_call, const Field& name, std::optional<int32_t> message);
  // The next text may be ahead of those so far, as a system's text is of the tools.
  void Rewind() { cursor_ = 0; }

  PromptLocation Locate(int32_t token) const;

 private:
  struct Span {
    PromptLocation location;  // Of its beginning. With no character, it reaches to the next span.
    size_t end = 0;
  };

  bool Add(std::string_view wanted, PromptLocation location);
  size_t FindLikeliest(std::string_view wanted, size_t from);

  std::string text_;
  std::vector<size_t> starts_;  // [token], and then the end.
  std::vector<size_t> control_starts_;
  std::multimap<size_t, Span> spans_;  // By where they begin in `text_`.
  size_t cursor_ = 0;
  size_t far_bytes_left_ = 0;
};

}  // namespace kvkeep
