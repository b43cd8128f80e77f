// Turns the bytes of generated tokens into text that is safe to show: valid UTF-8 that ends before
// the first stop string. The text does not depend on how the bytes were split into tokens. Use it
// from one thread at a time.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvkeep {

class ReplyText {
 public:
  // Each stop string is valid UTF-8, and not empty.
  explicit ReplyText(const std::vector<std::string>& stop_strings);

  // Returns the text that has become certain. An unfinished character, or what may be the start of
  // a stop string, is held back.
  std::string Append(std::string_view bytes);

  // Returns all that was held back. Call it last.
  std::string Flush();

  bool stopped() const { return !stop_string_.empty(); }
  const std::string& stop_string() const { return stop_string_; }  // The one that stopped it.

  // Whole characters so far, those held back included.
  int64_t characters() const { return characters_; }

 private:
  // Knuth-Morris-Pratt, so that each byte of the reply costs constant time on average.
  class Matcher {
   public:
    explicit Matcher(std::string pattern);

    // Returns how many bytes of the pattern the text now ends with.
    size_t Advance(char byte);
    bool complete() const { return matched_ == pattern_.size(); }

   private:
    size_t Extend(size_t matched, char byte) const;

    std::string pattern_;
    std::vector<size_t> borders_;  // [i]: the longest proper prefix that also ends pattern[0..i].
    size_t matched_ = 0;
  };

  std::string Release(std::string_view text);

  std::vector<Matcher> matchers_;
  std::string unfinished_character_;
  std::string held_;
  int64_t characters_ = 0;
  std::string stop_string_;
};

}  // namespace kvkeep
