#include "server/text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {

size_t StopStrings::Pattern::Extend(size_t matched, char byte) const {
  while (matched == text.size() || (matched > 0 && text[matched] != byte)) {
    matched = borders[matched - 1];
  }
  return text[matched] == byte ? matched + 1 : 0;
}

StopStrings::StopStrings(const std::vector<std::string>& strings) {
  std::vector<Pattern> patterns;
  for (const std::string& text : strings) {
    KVKEEP_CHECK(!text.empty());
    Pattern& pattern = patterns.emplace_back(Pattern{text, std::vector<size_t>(text.size())});
    for (size_t i = 1; i < text.size(); ++i) {
      pattern.borders[i] = pattern.Extend(pattern.borders[i - 1], text[i]);
    }
  }
  patterns_ = std::make_shared<std::vector<Pattern>>(std::move(patterns));
}

StopMatcher::StopMatcher(StopStrings stops)
    : stops_(std::move(stops)), matched_(stops_.patterns().size()) {}

// A match starts where a character does, so holding one back never splits a character.
std::string StopMatcher::Add(std::string_view text, bool hidden) {
  if (!stop_string_.empty()) return {};
  for (size_t i = 0; i < text.size(); ++i) {
    held_ += text[i];
    const Kind hidden_kind = i == 0 ? Kind::kBeginsHidden : Kind::kInsideHidden;
    kinds_.push_back(hidden ? hidden_kind : Kind::kShown);
    const size_t start = Advance(text[i], hidden);
    if (stop_string_.empty()) continue;
    held_.resize(start);
    return Flush();
  }
  // All may go but the longest start of a stop string, in either view of the text.
  Matched longest;
  for (const auto& [shown, written] : matched_) {
    longest = {std::max(longest.shown, shown), std::max(longest.written, written)};
  }
  return Release(std::min(StartOfLastShown(longest.shown), held_.size() - longest.written));
}

// Of the stop strings that end here, notes the one that begins first, and returns where it does.
size_t StopMatcher::Advance(char byte, bool hidden) {
  size_t first = held_.size();
  for (size_t i = 0; i < matched_.size(); ++i) {
    const StopStrings::Pattern& pattern = stops_.patterns()[i];
    const size_t size = pattern.text.size();
    auto& [shown, written] = matched_[i];
    written = pattern.Extend(written, byte);
    if (!hidden) shown = pattern.Extend(shown, byte);
    if (!enabled_) continue;
    size_t start = !hidden && shown == size ? StartOfLastShown(size) : first;
    if (written == size && kinds_[held_.size() - size] != Kind::kInsideHidden) {
      start = std::min(start, held_.size() - size);
    }
    if (start >= first) continue;
    first = start;
    stop_string_ = pattern.text;
  }
  return first;
}

// Where in `held_` its last `bytes` shown bytes begin. Hidden ones may lie between them.
size_t StopMatcher::StartOfLastShown(size_t bytes) const {
  size_t start = held_.size();
  while (bytes > 0) bytes -= kinds_[--start] == Kind::kShown ? 1 : 0;
  return start;
}

std::string StopMatcher::Release(size_t end) {
  std::string shown;
  for (size_t i = 0; i < end; ++i) {
    if (kinds_[i] == Kind::kShown) shown += held_[i];
  }
  held_.erase(0, end);
  kinds_.erase(kinds_.begin(), kinds_.begin() + end);
  return shown;
}

}  // namespace kvkeep
