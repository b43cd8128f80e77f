// Python's re.match, for the patterns that configs apply to the names of modules. std::regex can
// backtrack without bound, and a config comes from a stranger, so this follows every way through a
// pattern at once, and counts its steps.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace kvkeep::plan {

// One name, to be tried against many patterns. Not thread-safe.
class NameMatcher {
 public:
  // `name` is ASCII, and shorter than 128 letters. `steps_left` must outlive the matcher.
  NameMatcher(std::string_view name, int64_t& steps_left);

  // Whether the pattern matches at the name's start. Absent if the steps run out, or the pattern is
  // malformed or has a lookbehind, a flag, a backreference or a word boundary.
  std::optional<bool> Matches(std::string_view pattern);

 private:
  // Bit i stands for the position before letter i.
  using Positions = std::bitset<128>;

  // Each reads one part of the pattern, and gives the positions where it can end if it starts
  // `from`.
  Positions Choice(Positions from);
  Positions Repetition(Positions from);
  Positions Atom(Positions from);
  Positions Group(Positions from);
  Positions Lookahead(Positions from, bool wanted);

  // Each gives the positions of the letters that it stands for.
  Positions Class();
  Positions Escape();
  Positions Range(char first, char last) const;

  std::pair<int32_t, int32_t> Quantifier();
  int32_t Number(int32_t otherwise);
  bool Take(std::string_view text);
  char Next();
  void GiveUp();

  std::array<Positions, 128> positions_of_letter_;
  Positions any_letter_;
  size_t length_;
  int64_t& steps_left_;
  std::string_view rest_;  // Of the pattern.
  int32_t depth_ = 0;
  bool failed_ = false;
};

}  // namespace kvkeep::plan
