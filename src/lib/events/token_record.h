// The tokens behind a disk's blocks, kept on that disk so that a restart can announce them. A
// record is one page, sealed and stored as a block of its owner's. So it is encrypted, counts
// against the disk's size and the quota, is whole or absent after a crash, and goes with an erasure
// or the TTL. Plain values.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/token.h"
#include "lib/store/owner.h"

namespace kvkeep {

// Whole blocks that follow one another.
struct TokenRun {
  Digest parent_key{};
  int32_t parent_depth = 0;  // 0 is a scope's root.
  std::vector<Token> tokens;
};

class TokenRecord {
 public:
  // The end of the ids of one owner's records for one model, by which they are found.
  static uint64_t MarkOf(const Owner& owner, const Digest& model_key);
  static uint64_t MarkIn(const BlockName& name);

  // No runs if it is damaged, or of a later version.
  static std::vector<TokenRun> Open(const Owner& owner, const StoredBlock& block,
                                    int32_t block_tokens);

  // False if the page is full. An empty one has room for a block of any size.
  bool Add(const Digest& parent_key, int32_t parent_depth, const Digest& key,
           std::span<const Token> tokens);

  // Under a new name each time.
  std::shared_ptr<const StoredBlock> Seal(const Owner& owner, const Digest& model_key,
                                          WallTime used_at) const;

 private:
  std::vector<TokenRun> runs_;
  Digest last_key_{};
  size_t bytes_ = 0;
};

}  // namespace kvkeep
