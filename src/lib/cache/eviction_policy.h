// Chooses which cached block the pool gives up next. Its candidates are the blocks that nobody
// holds or retains.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "kvkeep/layout.h"
#include "lib/cache/block.h"
#include "lib/cache/checkpoint.h"
#include "lib/policy/tier_policy.h"

namespace kvkeep {

class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  virtual void set_time(Instant /*now*/) {}

  // What it learns by itself, if anything.
  virtual ReuseModel* model() { return nullptr; }

  // A held block has got its key.
  virtual void Publish(BlockId /*id*/, const BlockKey& /*key*/) {}

  // A held block with a key is about to be let go of, and a later prompt is expected to need it.
  virtual void Expect(BlockId /*id*/) {}

  // A held block with a key is the last of a checkpoint's, or is one for a further reason.
  virtual void Describe(BlockId /*id*/, const CheckpointTraits& /*traits*/) {}

  // A prompt goes on from the checkpoint whose last block has this key, or would if it were there.
  // Returns the prompt's lineage, if the policy knows of that checkpoint.
  virtual std::optional<Lineage> NoteReturn(const BlockKey& /*key*/) { return std::nullopt; }

  // These become candidates. They are one sequence's, last block first, and each is useless without
  // the next. `parent` is the block before them, if it is not a candidate too.
  virtual void Add(std::span<const BlockId> chain, std::optional<BlockId> parent) = 0;

  // A candidate is one no longer: because a request wants it, if `used`.
  virtual void Remove(BlockId id, bool used) = 0;

  // A block that is not a candidate has lost its key.
  virtual void Unpublish(BlockId /*id*/, RemovalCause /*cause*/) {}

  // Called only while there is a candidate.
  virtual BlockId Victim() = 0;
};

// Least recently released first, which takes a prefix's tail before its head.
std::unique_ptr<EvictionPolicy> MakeLruPolicy();

// Makes the pool a tier of `policy`, which must also hear of the requests.
std::unique_ptr<EvictionPolicy> MakeLearnedPolicy(std::shared_ptr<TierPolicy> policy,
                                                  CacheTier tier);

// For a pool with recurrent state. It weighs what a checkpoint saves against its bytes, and only
// tells `policy` what the pool holds. It remembers about `evicted_keys` keys.
std::unique_ptr<EvictionPolicy> MakeCheckpointPolicy(const Layout& layout,
                                                     std::shared_ptr<TierPolicy> policy,
                                                     size_t evicted_keys = kDefaultEvictedKeys);

}  // namespace kvkeep
