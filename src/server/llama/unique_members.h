// Keeps the items of some arrays, and the keys of some objects, from coming twice in a reply, which
// no grammar can. It knows them by the text that opens them, which comments in the grammar give.
// The grammar holds what follows to JSON.
#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kvkeep {

class UniqueMembers {
 public:
  // White space to JSON, which no string can hold.
  static constexpr std::string_view kMark = "\t";

  // The line of GBNF for containers that `opening` begins. That is a key in JSON, then `: [` or
  // `: {`. Or it is `kMark`, for any container that has that after its bracket.
  static std::string Note(std::string_view opening);

  explicit UniqueMembers(std::string_view gbnf);

  bool is_needed() const { return !openings_.empty(); }

  // False if the piece would end a member that its container has already.
  bool Allows(std::string_view piece) const;
  // Whether the piece would leave a member begun, and so far like an earlier one.
  bool MayRepeat(std::string_view piece) const;
  void Add(std::string_view piece);

 private:
  static constexpr size_t kNowhere = SIZE_MAX;

  // Offsets are into the reply.
  struct Container {
    size_t start = 0;
    bool is_unique = false;
    size_t member_start = kNowhere;  // Nowhere once the item or the key has ended.
  };

  struct Position {
    std::vector<Container> open;  // The outermost is unique.
    bool in_string = false;
    bool after_backslash = false;
  };

  // Each is beside its container's start.
  struct Members {
    std::set<std::pair<size_t, size_t>> hashes;
    std::set<std::pair<size_t, std::string>> texts;
  };

  // Reads `piece` after the reply so far. False if a member in it is not new.
  bool Read(std::string_view piece, Position& position, Members& added) const;
  void ReadMark(size_t at, std::string_view piece, std::vector<Container>& open) const;
  bool ReadSeparator(size_t at, std::string_view piece, std::vector<Container>& open,
                     Members& added) const;
  bool EndMember(Container& container, size_t end, std::string_view piece, Members& added) const;
  bool OpensUnique(size_t end, std::string_view piece) const;
  std::string TextOf(size_t start, size_t end, std::string_view piece) const;

  std::set<std::string, std::less<>> openings_;
  size_t longest_opening_ = 0;
  std::string text_;
  Position position_;
  Members members_;
  bool may_repeat_ = false;  // Of the reply so far.
};

}  // namespace kvkeep
