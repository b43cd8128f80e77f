#include "server/api/prompt_map.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "lib/base/strings.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kLocationExcerptBytes = 48;
constexpr size_t kAmbiguousTextBytes = 32;
constexpr size_t kTemplateProseBytes = 512;
// A text that the template dropped is sought in all of the prompt, but only so often. From then on
// texts are sought only this near, so that the time stays linear.
constexpr size_t kWholeSearches = 64;
constexpr size_t kNearBytes = 4096;

// Unlike string_view's find, memmem takes linear time.
size_t FindBytes(std::string_view text, std::string_view wanted, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
}

std::string_view WholeCharacters(std::string_view bytes) {
  return bytes.substr(0, WholeCharactersLength(bytes));
}

}  // namespace

PromptMap::PromptMap(const Vocabulary& vocabulary, std::span<const Token> prompt) {
  for (const Token token : prompt) {
    starts_.push_back(text_.size());
    if (vocabulary.IsControl(token)) control_starts_.push_back(text_.size());
    text_ += vocabulary.Piece(token);
  }
  starts_.push_back(text_.size());
  far_bytes_left_ = kWholeSearches * text_.size();
}

PromptLocation PromptMap::Locate(int32_t token) const {
  const size_t begin = starts_[token];
  const size_t end = starts_[token + 1];
  // The span that the token is in, or else the next, since a template's words lead up to a text.
  auto span = spans_.lower_bound(end);
  if (span != spans_.begin()) {
    const Span& before = std::prev(span)->second;
    if (!before.location.character || begin <= before.end) --span;
  }
  const std::string_view text = text_;
  PromptLocation location = span == spans_.end() ? PromptLocation() : span->second.location;
  location.excerpt = ToValidUtf8(WholeCharacters(text.substr(begin, kLocationExcerptBytes)));
  if (!location.character || span->first >= end) {
    location.character.reset();
  } else if (begin > span->first) {
    *location.character +=
        CountCharacters(WholeCharacters(text.substr(span->first, begin - span->first)));
  }
  return location;
}

// A template may trim a text or drop its reasoning, and the server may drop its first line.
void PromptMap::AddText(const Field& text, std::optional<int32_t> message) {
  if (!text.is_string()) return;
  const std::string value = *text.String();
  const std::string_view whole = Trim(value);
  for (const size_t skipped : {size_t{0}, whole.find('\n'), whole.rfind('\n')}) {
    if (skipped >= whole.size()) return;
    const std::string_view wanted = Trim(whole.substr(skipped));
    const std::string_view ahead(value.data(), &wanted.front() - value.data());
    if (Add(wanted, {text.path(), message, CountCharacters(ahead)})) return;
  }
}

void PromptMap::AddTool(const Field& tool_or_call, const Field& name,
                        std::optional<int32_t> message) {
  if (name.is_string()) Add('"' + *name.String() + '"', {tool_or_call.path(), message});
}

bool PromptMap::Add(std::string_view wanted, PromptLocation location) {
  size_t begin = FindLikeliest(wanted, cursor_);
  // Some templates move a message, but a short text that was dropped could be found anywhere.
  if (begin == kNowhere && wanted.size() > kAmbiguousTextBytes) begin = FindLikeliest(wanted, 0);
  if (begin == kNowhere) return false;
  cursor_ = begin + wanted.size();
  spans_.emplace(begin, Span{std::move(location), cursor_});
  return true;
}

// A short text may also be in the template's own words, but there it seldom ends a turn.
size_t PromptMap::FindLikeliest(std::string_view wanted, size_t from) {
  const size_t near_end = from + wanted.size() + kNearBytes;
  const std::string_view reach = std::string_view(text_).substr(0, near_end + far_bytes_left_);
  const size_t first = FindBytes(reach, wanted, from);
  far_bytes_left_ -= std::max(std::min(first, reach.size()), near_end) - near_end;
  if (first == kNowhere || wanted.size() > kAmbiguousTextBytes) return first;
  const std::string_view near = std::string_view(text_).substr(0, first + kTemplateProseBytes);
  for (size_t at = first; at != kNowhere; at = FindBytes(near, wanted, at + 1)) {
    if (std::ranges::binary_search(control_starts_, at + wanted.size())) return at;
  }
  return first;
}

}  // namespace kvkeep
