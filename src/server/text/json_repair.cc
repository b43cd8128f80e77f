#include "server/text/json_repair.h"

#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"
#include "lib/json/json.h"

namespace kvkeep {
namespace {

constexpr size_t kUnicodeEscapeBytes = 6;

bool IsOneOf(char byte, std::string_view bytes) { return bytes.find(byte) != std::string::npos; }

bool IsInWord(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || IsOneOf(byte, "_+-.");
}

// Whether `byte` can stand at this place in a run of \uXXXX.
bool FitsUnicodeEscape(char byte, size_t place) {
  place %= kUnicodeEscapeBytes;
  return place < 2 ? byte == "\\u"[place] : std::isxdigit(static_cast<unsigned char>(byte)) != 0;
}

bool IsDriveAndBackslash(std::string_view text) {
  return text.size() == 3 && std::isalpha(static_cast<unsigned char>(text[0])) != 0 &&
         text.ends_with(":\\");
}

}  // namespace

std::string EscapeForJson(char byte) {
  if (static_cast<unsigned char>(byte) >= ' ' && !IsOneOf(byte, "\"\\")) return {byte};
  const std::string quoted = Json(std::string{byte}).dump();
  return quoted.substr(1, quoted.size() - 2);
}

void JsonNesting::Add(char byte) {
  if (in_string_) {
    in_string_ = escaped_ || byte != '"';
    escaped_ = !escaped_ && byte == '\\';
  } else if (byte == '"') {
    in_string_ = true;
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

// A string with both a real escape and a backslash that escapes nothing has two readings, and so
// fails.
bool JsonRepair::Add(char byte, std::string& json) {
  if (quote_ != 0) {
    const bool in_head = head_.size() < 3;
    if (in_head) head_ += byte;
    if (!path_.empty() || (in_head && IsDriveAndBackslash(head_))) path_ += byte;
    AddToString(byte, json);
    return is_path_ || !(has_escape_ && has_stray_backslash_);
  }
  if (IsInWord(byte)) {
    word_ += byte;
    return word_.size() > 1 || BeginValue(/*may_be_key=*/true, json);
  }
  if (!word_.empty() && !EndWord(json)) return false;
  if (!IsOneOf(byte, " \t\r\n")) return AddMark(byte, json);
  (comma_.empty() ? json : comma_) += byte;
  return true;
}

bool JsonRepair::AddMark(char byte, std::string& json) {
  const bool in_object = open_.ends_with('{');
  const Expected member = in_object ? Expected::kKey : Expected::kValue;
  if (byte == ',' && expected_ == Expected::kComma && !open_.empty()) {
    comma_ = ",";
    expected_ = member;
    return true;
  }
  if (IsOneOf(byte, "\"'") && BeginValue(/*may_be_key=*/true, json)) {
    quote_ = std::exchange(byte, '"');
    head_.clear();
    is_path_ = has_escape_ = has_stray_backslash_ = false;
  } else if (IsOneOf(byte, "{[") && BeginValue(/*may_be_key=*/false, json)) {
    open_ += byte;
    expected_ = byte == '{' ? Expected::kKey : Expected::kValue;
  } else if (byte == ':' && expected_ == Expected::kColon) {
    expected_ = Expected::kValue;
  } else if (!open_.empty() && byte == (in_object ? '}' : ']') &&
             (expected_ == Expected::kComma || expected_ == member)) {
    comma_.clear();
    open_.pop_back();
    expected_ = Expected::kComma;
  } else {
    return false;
  }
  json += byte;
  return true;
}

bool JsonRepair::BeginValue(bool may_be_key, std::string& json) {
  json += std::exchange(comma_, {});
  return expected_ == Expected::kValue || (may_be_key && expected_ == Expected::kKey);
}

bool JsonRepair::EndWord(std::string& json) {
  std::string word = std::exchange(word_, {});
  if (expected_ == Expected::kKey) word = '"' + word + '"';
  if (word == "True") word = "true";
  if (word == "False") word = "false";
  if (word == "None") word = "null";
  json += word;
  EndValue();
  return Json::accept(word);
}

void JsonRepair::EndValue() {
  expected_ = expected_ == Expected::kKey ? Expected::kColon : Expected::kComma;
}

void JsonRepair::AddToString(char byte, std::string& json) {
  if (!escape_.empty()) return AddToEscape(byte, json);
  if (byte == '\\' && !is_path_) return escape_.push_back(byte);
  if (byte != quote_) return Write(EscapeForJson(byte), json);
  EndPath(json);
  json += '"';
  quote_ = 0;
  EndValue();
}

void JsonRepair::AddToEscape(char byte, std::string& json) {
  const size_t place = escape_.size();
  escape_ += byte;
  if (place == 1 && IsOneOf(byte, "\"'\\/bfnrt")) {
    // The model knows how to escape these, so the string is no bare path.
    if (IsOneOf(byte, "\"'\\")) EndPath(json);
    has_escape_ |= !IsOneOf(byte, "\"'");
    const std::string escape = std::exchange(escape_, {});
    return Write(byte == '\'' ? "'" : escape, json);
  }
  const bool fits = FitsUnicodeEscape(byte, place);
  if (!fits && place < kUnicodeEscapeBytes) return TakeBackslashAsText(json);
  if (fits && escape_.size() % kUnicodeEscapeBytes != 0) return;
  if (fits && Json::accept('"' + escape_ + '"')) return Write(std::exchange(escape_, {}), json);
  if (escape_.size() == kUnicodeEscapeBytes && IsOneOf(escape_[3], "89abAB"))
    return;  // A first half.
  const std::string rest = std::exchange(escape_, {}).substr(kUnicodeEscapeBytes);
  Write("\\ufffd", json);
  for (const char each : rest) AddToString(each, json);
}

// In what began like a path, the backslashes before this one were text too, so it is read again.
void JsonRepair::TakeBackslashAsText(std::string& json) {
  has_stray_backslash_ = true;
  is_path_ = !path_.empty();
  const std::string text = is_path_ ? std::exchange(path_, {}) : escape_;
  escape_.clear();
  path_as_json_.clear();
  json += "\\\\";
  for (const char byte : text.substr(1)) AddToString(byte, json);
}

void JsonRepair::Write(std::string_view text, std::string& json) {
  (path_.empty() ? json : path_as_json_) += text;
}

void JsonRepair::EndPath(std::string& json) {
  json += std::exchange(path_as_json_, {});
  path_.clear();
}

std::optional<std::string> RepairJson(std::string_view text) {
  JsonRepair repair;
  std::string json;
  for (const char byte : text) {
    if (!repair.Add(byte, json)) return std::nullopt;
  }
  // Only what follows a number or a constant ends it.
  if (!repair.Add(' ', json) || !repair.is_whole()) return std::nullopt;
  json.pop_back();
  return json;
}

std::optional<std::string> RepairJsonObject(std::string_view text) {
  return Trim(text).starts_with('{') ? RepairJson(text) : std::nullopt;
}

}  // namespace kvkeep
