#include "chat/reply_text.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "chat/utf8.h"

namespace kvkeep {

ReplyText::Matcher::Matcher(std::string pattern)
    : pattern_(std::move(pattern)), borders_(pattern_.size()) {
  KVKEEP_CHECK(!pattern_.empty());
  for (size_t i = 1; i < pattern_.size(); ++i) borders_[i] = Extend(borders_[i - 1], pattern_[i]);
}

size_t ReplyText::Matcher::Extend(size_t matched, char byte) const {
  while (matched > 0 && pattern_[matched] != byte) matched = borders_[matched - 1];
  return pattern_[matched] == byte ? matched + 1 : 0;
}

size_t ReplyText::Matcher::Advance(char byte) { return matched_ = Extend(matched_, byte); }

ReplyText::ReplyText(const std::vector<std::string>& stop_strings)
    : matchers_(stop_strings.begin(), stop_strings.end()) {}

std::string ReplyText::Append(std::string_view bytes) {
  const std::string pending = unfinished_character_ + std::string(bytes);
  const size_t whole = WholeCharactersLength(pending);
  unfinished_character_ = pending.substr(whole);
  return Release(ToValidUtf8(std::string_view(pending).substr(0, whole)));
}

std::string ReplyText::Flush() {
  const std::string text = Release(ToValidUtf8(std::exchange(unfinished_character_, {})));
  return text + std::exchange(held_, {});
}

// A match starts where a character does, so holding one back never splits a character.
std::string ReplyText::Release(std::string_view text) {
  if (stopped() || text.empty()) return {};
  characters_ += CountCharacters(text);
  size_t partial = 0;
  for (const char byte : text) {
    held_ += byte;
    partial = 0;
    size_t complete = 0;
    for (Matcher& matcher : matchers_) {
      const size_t matched = matcher.Advance(byte);
      partial = std::max(partial, matched);
      if (matcher.complete()) complete = std::max(complete, matched);
    }
    if (complete > 0) {
      stop_string_ = held_.substr(held_.size() - complete);
      held_.resize(held_.size() - complete);
      return std::exchange(held_, {});
    }
  }
  std::string certain = held_.substr(0, held_.size() - partial);
  held_.erase(0, certain.size());
  return certain;
}

}  // namespace kvkeep
