#include "server/llama/unique_members.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "lib/json/json.h"

namespace kvkeep {
namespace {

constexpr std::string_view kUniqueNote = "# unique ";

// The same for values that JSON Schema takes for equal, however they are spelt. Two others that
// collide only make one of them unavailable.
size_t HashOfValue(const Json& value) {
  const auto mix = [](size_t one, size_t other) {
    return std::hash<std::string>()(std::to_string(one) + " " + std::to_string(other));
  };
  if (value.is_number()) return std::hash<double>()(value.get<double>());
  if (!value.is_structured()) return std::hash<std::string>()(ToText(value));
  size_t hash = value.is_object() ? 1 : 2;
  for (auto member = value.begin(); member != value.end(); ++member) {
    hash = value.is_array()
               ? mix(hash, HashOfValue(*member))
               : hash + mix(std::hash<std::string>()(member.key()), HashOfValue(*member));
  }
  return hash;
}

std::string WithoutIndent(std::string text) {
  text.erase(0, text.find_first_not_of(" \t"));
  return text;
}

}  // namespace

std::string UniqueMembers::Note(std::string_view opening) {
  return std::string(kUniqueNote) + std::string(opening);
}

UniqueMembers::UniqueMembers(std::string_view gbnf) {
  while (!gbnf.empty()) {
    const std::string_view line = gbnf.substr(0, gbnf.find('\n'));
    gbnf.remove_prefix(std::min(line.size() + 1, gbnf.size()));
    if (!line.starts_with(kUniqueNote)) continue;
    const std::string& opening = *openings_.emplace(line.substr(kUniqueNote.size())).first;
    longest_opening_ = std::max(longest_opening_, opening.size());
  }
}

bool UniqueMembers::Allows(std::string_view piece) const {
  if (piece.find_first_of("\",]}") == std::string_view::npos) return true;
  Position position = position_;
  Members added;
  return Read(piece, position, added);
}

bool UniqueMembers::MayRepeat(std::string_view piece) const {
  const bool is_apart = position_.open.empty() || (position_.in_string && !may_repeat_);
  if (is_apart && piece.find(',') == std::string_view::npos) return false;
  Position position = position_;
  Members added;
  Read(piece, position, added);
  return std::ranges::any_of(position.open, [&](const Container& container) {
    if (!container.is_unique || container.member_start == kNowhere) return false;
    const std::string text =
        WithoutIndent(TextOf(container.member_start, text_.size() + piece.size(), piece));
    // A number has many spellings.
    const bool is_number = text.find_first_of("-0123456789") == 0;
    const Result<Json> number =
        ParseJson(is_number ? text.substr(0, text.find_last_of("0123456789") + 1) : "null");
    const auto is_like = [&](const Members& members) {
      const auto next = members.texts.lower_bound({container.start, text});
      return (next != members.texts.end() && next->first == container.start &&
              next->second.starts_with(text)) ||
             (is_number && number &&
              members.hashes.contains({container.start, HashOfValue(*number)}));
    };
    return is_like(members_) || is_like(added);
  });
}

void UniqueMembers::Add(std::string_view piece) {
  may_repeat_ = MayRepeat(piece);
  Members added;
  Read(piece, position_, added);
  members_.hashes.merge(added.hashes);
  members_.texts.merge(added.texts);
  text_ += piece;
}

bool UniqueMembers::Read(std::string_view piece, Position& position, Members& added) const {
  std::vector<Container>& open = position.open;
  bool is_new = true;
  for (size_t i = 0; i < piece.size(); ++i) {
    const char byte = piece[i];
    const size_t at = text_.size() + i;
    // JSON has no line break, so this was only text that looked like it.
    if (byte == '\n') position = {};
    if (position.in_string) {
      const bool is_escaped = std::exchange(position.after_backslash, false);
      position.after_backslash = !is_escaped && byte == '\\';
      position.in_string = is_escaped || byte != '"';
      if (!position.in_string) is_new &= EndMember(open.back(), at + 1, piece, added);
    } else if (byte == '[' || byte == '{') {
      const bool is_unique = OpensUnique(at + 1, piece);
      if (open.size() > kMaxJsonDepth) open.clear();
      if (is_unique || !open.empty()) open.push_back({at, is_unique, at + 1});
    } else if (byte == kMark[0] && at > 0 && openings_.contains(kMark)) {
      ReadMark(at, piece, open);
    } else if (!open.empty()) {
      position.in_string = byte == '"';
      is_new &= ReadSeparator(at, piece, open, added);
    }
  }
  return is_new;
}

void UniqueMembers::ReadMark(size_t at, std::string_view piece,
                             std::vector<Container>& open) const {
  if (TextOf(at - 1, at, piece).find_first_of("[{") != 0) return;
  if (open.empty()) open.push_back({at - 1, true, at});
  open.back().is_unique = true;
}

bool UniqueMembers::ReadSeparator(size_t at, std::string_view piece, std::vector<Container>& open,
                                  Members& added) const {
  const char byte = piece[at - text_.size()];
  if (byte != ',' && byte != ']' && byte != '}') return true;
  const bool is_new = EndMember(open.back(), at, piece, added);
  if (byte == ',') {
    open.back().member_start = at + 1;
    return is_new;
  }
  open.pop_back();
  return (open.empty() || EndMember(open.back(), at + 1, piece, added)) && is_new;
}

bool UniqueMembers::EndMember(Container& container, size_t end, std::string_view piece,
                              Members& added) const {
  const size_t start = std::exchange(container.member_start, kNowhere);
  if (!container.is_unique || start >= end) return true;
  std::string text = WithoutIndent(TextOf(start, end, piece));
  const Result<Json> value = ParseJson(text);
  if (!value) return true;
  const std::pair member(container.start, HashOfValue(*value));
  added.texts.emplace(container.start, std::move(text));
  return !members_.hashes.contains(member) && added.hashes.insert(member).second;
}

bool UniqueMembers::OpensUnique(size_t end, std::string_view piece) const {
  constexpr size_t kAfterName = 4;  // The closing quote, the colon, a space and the bracket.
  if (end <= kAfterName || !TextOf(end - kAfterName, end, piece).starts_with("\": ")) return false;
  const std::string tail = TextOf(end - std::min(end, longest_opening_), end, piece);
  // The name begins at the last quote that is not escaped.
  size_t start = tail.size() - std::min(tail.size(), kAfterName);
  while (start > 0) {
    start = tail.rfind('"', start - 1);
    if (start == std::string::npos) return false;
    if (start == 0 || tail[start - 1] != '\\') break;
  }
  return openings_.contains(std::string_view(tail).substr(start));
}

// Of the reply so far with `piece` after it.
std::string UniqueMembers::TextOf(size_t start, size_t end, std::string_view piece) const {
  const size_t size = text_.size();
  std::string text = start < size ? text_.substr(start, end - start) : "";
  if (end > size) text += piece.substr(0, end - size).substr(start - std::min(start, size));
  return text;
}

}  // namespace kvkeep
