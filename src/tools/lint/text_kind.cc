#include <algorithm>
#include <cctype>
#include <string>

#include "tools/lint/repair.h"

namespace kvkeep::lint {
namespace {

constexpr size_t kLongestRemarkBytes = 256;
constexpr size_t kShortestIdChars = 6;

// Digits become 0, letters a, and all else stays.
std::string ShapeOf(std::string_view text) {
  std::string shape;
  for (const unsigned char byte : text) {
    const char other = std::isalpha(byte) != 0 ? 'a' : static_cast<char>(byte);
    shape += std::isdigit(byte) != 0 ? '0' : other;
  }
  return shape;
}

bool HasId(std::string_view shape) {
  for (size_t begin = 0; begin < shape.size();) {
    const size_t end = std::min(shape.find_first_not_of("0a", begin), shape.size());
    const std::string_view word = shape.substr(begin, end - begin);
    if (word.size() >= kShortestIdChars && word.find('0') != std::string_view::npos) return true;
    begin = end + 1;
  }
  return false;
}

}  // namespace

Kind KindOfText(std::string_view text) {
  if (text.size() > kLongestRemarkBytes) return Kind::kRetrievedText;
  const std::string shape = ShapeOf(text);
  for (const char* time : {"0:00", "0000-00-00", "0/0000", "0000/00/", "0.00.0000", "0, 0000"}) {
    if (shape.find(time) != std::string::npos) return Kind::kTimestamp;
  }
  return HasId(shape) ? Kind::kId : Kind::kVariableText;
}

}  // namespace kvkeep::lint
