// Finds the part of a request that a token of its prompt came from. A template may do anything with
// a message, so this looks for the request's texts in the prompt's. Immutable once made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/field.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

struct PromptPlace {
  // Such as `messages[2].content`. Nothing after the last of the request's texts.
  std::optional<std::string> field;
  std::optional<int32_t> message;
  // Within the field's text. Nothing in a tool, or in what the template writes ahead of the text.
  std::optional<int64_t> character;
  std::string excerpt;  // A little of the prompt from the token on, as valid UTF-8.
};

class PromptMap {
 public:
  // `prompt` was made from `body`. It borrows nothing.
  PromptMap(const Field& body, const Vocabulary& vocabulary, std::span<const Token> prompt);

  PromptPlace PlaceOf(int32_t token) const;

 private:
  struct Span {
    PromptPlace place;  // Of `begin`. With no character, it reaches to the next span.
    size_t begin = 0;
    size_t end = 0;
  };

  void AddContent(const Field& content, std::optional<int32_t> message);
  void AddText(const Field& text, std::optional<int32_t> message);
  void AddTools(const Field& list, std::optional<int32_t> message);
  void AddTool(const Field& tool, std::optional<int32_t> message);  // Or a call of one.
  bool Add(std::string_view wanted, PromptPlace place);
  size_t FindLikeliest(std::string_view wanted, size_t from);

  std::string text_;
  std::vector<size_t> starts_;  // [token], and then the end.
  std::vector<size_t> control_starts_;
  std::vector<Span> spans_;
  size_t cursor_ = 0;
  size_t far_bytes_left_ = 0;
};

}  // namespace kvkeep
