// Turns what a model writes for a JSON value into JSON, as it is generated. Valid JSON passes
// unchanged, but for half of a surrogate pair, which many readers refuse.
//
// It mends only what has one meaning: Python's quotes and constants, keys without quotes, trailing
// commas, control characters in a string, and a backslash that escapes nothing. It guesses at no
// missing comma, quote or bracket, nor at whether `src\main\test` has a tab.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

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

class JsonRepair {
 public:
  // Appends what has become certain to `json`. After false, the text cannot be mended.
  bool Add(char byte, std::string& json);

  bool is_whole() const { return open_.empty() && expected_ == Expected::kComma; }

 private:
  enum class Expected { kValue, kKey, kColon, kComma };

  bool AddMark(char byte, std::string& json);
  bool BeginValue(bool may_be_key, std::string& json);
  bool EndWord(std::string& json);
  void EndValue();
  void AddToString(char byte, std::string& json);
  void AddToEscape(char byte, std::string& json);
  void TakeBackslashAsText(std::string& json);
  void Write(std::string_view text, std::string& json);
  void EndPath(std::string& json);

  Expected expected_ = Expected::kValue;
  std::string open_;   // Brackets.
  std::string comma_;  // With the white space after it, until it is known not to trail.
  std::string word_;   // A number, a constant or a bare key.

  char quote_ = 0;      // Of the string that is open.
  std::string head_;    // Its first three bytes.
  std::string escape_;  // From its backslash, until it is whole.
  // After a drive letter, `\n` is a line break unless some other backslash escapes nothing. Until
  // that is known, the string is held both as it was written and as JSON.
  std::string path_;
  std::string path_as_json_;
  bool has_escape_ = false;  // One that may have been meant as a backslash and a letter.
  bool has_stray_backslash_ = false;
  bool is_path_ = false;  // Each backslash is text.
};

// How a JSON string has this byte.
std::string EscapeForJson(char byte);

// Nothing unless all of `text` is one value, or one object.
std::optional<std::string> RepairJson(std::string_view text);
std::optional<std::string> RepairJsonObject(std::string_view text);

}  // namespace kvkeep
