#include "lib/plan/name_regex.h"

#include <cctype>
#include <charconv>

#include "lib/base/check.h"

namespace kvkeep::plan {
namespace {

constexpr int32_t kMaxGroupDepth = 32;

}  // namespace

NameMatcher::NameMatcher(std::string_view name, int64_t& steps_left)
    : length_(name.size()), steps_left_(steps_left) {
  KVKEEP_CHECK(name.size() < any_letter_.size());
  for (size_t at = 0; at < name.size(); ++at) {
    positions_of_letter_.at(static_cast<unsigned char>(name[at])).set(at);
    any_letter_.set(at);
  }
}

std::optional<bool> NameMatcher::Matches(std::string_view pattern) {
  rest_ = pattern;
  failed_ = false;
  const bool matches = Choice(1).any();
  if (failed_ || !rest_.empty()) return std::nullopt;
  return matches;
}

NameMatcher::Positions NameMatcher::Choice(Positions from) {
  Positions ends;
  do {
    Positions at = from;
    while (!failed_ && !rest_.empty() && rest_.front() != '|' && rest_.front() != ')') {
      at = Repetition(at);
    }
    ends |= at;
  } while (Take("|"));
  return ends;
}

// There is no compiled form, so each round reads the atom's text again.
NameMatcher::Positions NameMatcher::Repetition(Positions from) {
  const std::string_view atom = rest_;
  Positions reached = Atom(from);
  const auto [min, max] = Quantifier();
  const std::string_view after = rest_;
  Positions ends = min == 0 ? from : Positions();
  for (int32_t count = 1; count <= max && reached.any() && !failed_; ++count) {
    if (count >= min) {
      reached &= ~ends;  // Nothing new follows from a position that fewer rounds have reached.
      ends |= reached;
    }
    if (count == max) break;
    rest_ = atom;
    reached = Atom(reached);
  }
  rest_ = after;
  return ends;
}

NameMatcher::Positions NameMatcher::Atom(Positions from) {
  switch (const char letter = Next()) {
    case '(':
      return Group(from);
    case '^':
      return from & Positions(1);
    case '$':
      return from & Positions().set(length_);
    case '.':
      return (from & any_letter_) << 1;
    case '[':
      return (from & Class()) << 1;
    case '\\':
      return (from & Escape()) << 1;
    case '*':
    case '+':
    case '?':
      GiveUp();
      return {};
    default:
      return (from & Range(letter, letter)) << 1;
  }
}

NameMatcher::Positions NameMatcher::Group(Positions from) {
  Positions ends;
  if (++depth_ > kMaxGroupDepth) {
    GiveUp();
  } else if (const bool wanted = Take("?="); wanted || Take("?!")) {
    ends = Lookahead(from, wanted);
  } else {
    Take("?:");
    ends = Choice(from);
  }
  --depth_;
  if (!Take(")")) GiveUp();
  return ends;
}

NameMatcher::Positions NameMatcher::Lookahead(Positions from, bool wanted) {
  const std::string_view body = rest_;
  Choice({});  // Reads past it, even if there is no position to try.
  for (size_t at = 0; at <= length_ && !failed_; ++at) {
    if (!from[at]) continue;
    rest_ = body;
    from[at] = Choice(Positions().set(at)).any() == wanted;
  }
  return from;
}

NameMatcher::Positions NameMatcher::Class() {
  const bool is_negated = Take("^");
  Positions letters;
  do {
    const char first = Next();
    if (first == '\\') {
      letters |= Escape();
    } else {
      letters |= Range(first, !rest_.starts_with("-]") && Take("-") ? Next() : first);
    }
  } while (!failed_ && !Take("]"));
  return is_negated ? any_letter_ & ~letters : letters;
}

NameMatcher::Positions NameMatcher::Escape() {
  const char letter = Next();
  if (std::isalnum(static_cast<unsigned char>(letter)) == 0) return Range(letter, letter);
  const int kind = std::tolower(letter);
  if (kind != 'd' && kind != 'w' && kind != 's') GiveUp();
  Positions letters = kind == 's' ? Range(' ', ' ') : Range('0', '9');
  if (kind == 'w') letters |= Range('a', 'z') | Range('A', 'Z') | Range('_', '_');
  return kind == letter ? letters : any_letter_ & ~letters;
}

NameMatcher::Positions NameMatcher::Range(char first, char last) const {
  Positions letters;
  for (size_t letter = static_cast<unsigned char>(first);
       letter <= static_cast<unsigned char>(last) && letter < positions_of_letter_.size();
       ++letter) {
    letters |= positions_of_letter_[letter];
  }
  return letters;
}

std::pair<int32_t, int32_t> NameMatcher::Quantifier() {
  std::pair<int32_t, int32_t> counts;
  switch (rest_.empty() ? '\0' : rest_.front()) {
    case '*':
    case '+':
      counts = {Next() == '+' ? 1 : 0, INT32_MAX};
      break;
    case '?':
      Next();
      counts = {0, 1};
      break;
    case '{':
      Next();
      counts.first = Number(0);
      counts.second = Take(",") ? Number(INT32_MAX) : counts.first;
      if (!Take("}") || counts.first > counts.second) GiveUp();
      break;
    default:
      return {1, 1};
  }
  Take("?");  // A lazy repetition matches the same names.
  return counts;
}

int32_t NameMatcher::Number(int32_t otherwise) {
  const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), otherwise).ptr;
  steps_left_ -= end - rest_.data();
  rest_.remove_prefix(end - rest_.data());
  return otherwise;
}

bool NameMatcher::Take(std::string_view text) {
  if (!rest_.starts_with(text)) return false;
  --steps_left_;
  rest_.remove_prefix(text.size());
  return true;
}

char NameMatcher::Next() {
  if (rest_.empty() || --steps_left_ < 0) {
    GiveUp();
    return '\0';
  }
  const char letter = rest_.front();
  rest_.remove_prefix(1);
  return letter;
}

void NameMatcher::GiveUp() {
  failed_ = true;
  rest_ = {};
}

}  // namespace kvkeep::plan
