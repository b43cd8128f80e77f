// Ends a text before its first stop string. The result does not depend on how the text was split.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kvkeep {

// Immutable, and cheap to copy, since a request may have a thousand replies.
class StopStrings {
 public:
  // For Knuth-Morris-Pratt, so that each byte of a reply costs constant time on average.
  struct Pattern {
    std::string text;
    std::vector<size_t> borders;  // [i]: the longest proper prefix that also ends text[0..i].

    // How many of its bytes a text ends with after `byte`, if it ended with `matched` before.
    size_t Extend(size_t matched, char byte) const;
  };

  // Each is valid UTF-8, and not empty.
  explicit StopStrings(const std::vector<std::string>& strings);
  StopStrings() : StopStrings(std::vector<std::string>()) {}

  std::span<const Pattern> patterns() const { return *patterns_; }

 private:
  std::shared_ptr<const std::vector<Pattern>> patterns_;
};

// Follows one reply. A stop string counts if it is in the text as the client gets it, or as the
// model wrote it, with its hidden control tokens; but it cannot begin inside one of those.
class StopMatcher {
 public:
  explicit StopMatcher(StopStrings stops);

  // These take valid UTF-8, and return the shown text that has become certain. What may be the
  // start of a stop string is held back.
  std::string Append(std::string_view text) { return Add(text, /*hidden=*/false); }
  std::string AppendHidden(std::string_view piece) { return Add(piece, /*hidden=*/true); }

  // A stop string that is completed while this is false does not count.
  void set_enabled(bool enabled) { enabled_ = enabled; }

  // Returns all that was held back. Call it last.
  std::string Flush() { return Release(held_.size()); }

  const std::string& stop_string() const { return stop_string_; }  // Empty until one is met.

 private:
  enum class Kind : uint8_t { kShown, kBeginsHidden, kInsideHidden };

  struct Matched {
    size_t shown = 0;
    size_t written = 0;
  };

  std::string Add(std::string_view text, bool hidden);
  size_t Advance(char byte, bool hidden);
  size_t StartOfLastShown(size_t bytes) const;
  std::string Release(size_t end);

  const StopStrings stops_;
  std::vector<Matched> matched_;  // [pattern]
  std::string held_;
  std::vector<Kind> kinds_;  // [byte of held_]
  std::string stop_string_;
  bool enabled_ = true;
};

}  // namespace kvkeep
