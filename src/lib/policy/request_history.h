// Follows requests through a RunTree: cuts each prompt into runs, tells the model which blocks
// came back, and keeps the LruShadow in step. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "lib/policy/lru_shadow.h"
#include "lib/policy/run_tree.h"

namespace kvkeep {

// Whether keys start at their prompt's start. If not, what is known to precede them counts too.
enum class KeySpan { kWhole, kPart };

struct ReplyTraits {
  ReplyEnding ending = ReplyEnding::kUnknown;
  int32_t tokens = 0;
};

class RequestHistory {
 public:
  RequestHistory(RunTree& tree, LruShadow& shadow) : tree_(tree), shadow_(shadow) {}

  // These two are as in TierPolicy.
  void Use(std::span<const uint64_t> hashes, KeySpan span, bool is_lookup);
  void Renew(std::span<const uint64_t> hashes, ReplyTraits reply);

  bool was_looked_up(uint32_t run) const { return run < notes_.size() && notes_[run].looked_up; }

 private:
  struct Note {
    uint64_t turn = 0;  // Equal for runs that one call renewed.
    bool looked_up = false;
    // Of the call that saw it last.
    uint64_t call = 0;
    int32_t taken = 0;
    int32_t held = 0;
    size_t first = 0;  // In the chain.
    KeyId last = kNoId;
  };
  struct Piece {
    size_t end = 0;
    RunTraits traits;
  };

  void ReadChain(std::span<const uint64_t> hashes, KeySpan span);
  bool Mark(KeyId id);
  bool Visit(uint32_t run);
  size_t FindPasts();
  size_t BodyBegin(size_t known_end, KeySpan span) const;
  void CutShared(size_t end);
  void LearnFromPasts();
  void LeavePasts(uint64_t abandoned_turn);
  void VisitPath(uint32_t run);
  void Restart(uint32_t run, const RunTraits& traits);
  void Close(uint32_t run);
  void Trim();

  RunTree& tree_;
  LruShadow& shadow_;
  std::vector<Note> notes_;      // [run]
  std::vector<uint32_t> marks_;  // [key] The low bits of the call that saw it last.
  uint64_t call_ = 0;
  // Of the call under way.
  std::vector<KeyId> chain_;
  std::vector<uint32_t> visited_;  // Runs.
  std::vector<Piece> pieces_;
};

}  // namespace kvkeep
