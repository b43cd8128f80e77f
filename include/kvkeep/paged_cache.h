// The cache without the loop, for an engine that schedules for itself: paged KV and recurrent
// state, with prefix reuse, forks, tiers and tenants. It owns their memory. Every method is safe
// from any thread, and steps on different sequences may be open at once.
//
//   Allocate -> (BeginStep -> Append, Attend for each layer -> Commit -> Extend)* -> Free
//
// It never preempts. When held blocks leave no room, Free a sequence and Allocate it again later:
// its full blocks come back from the pool or a tier.
//
// With recurrent layers, a hit ends only at a checkpoint: their state at the end of a block. The
// cache chooses where those are, but a state exists only where a step ends. So a prompt takes a few
// steps, each up to SequenceLength::chunk_end.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/paged_step.h"
#include "kvkeep/result.h"
#include "kvkeep/tensor.h"
#include "kvkeep/tiers.h"
#include "kvkeep/token.h"

namespace kvkeep {

// Never used twice by one cache, so an id that was freed is an error and not another's sequence.
enum class SequenceId : uint64_t {};

struct PagedCacheOptions {
  // Blocks are reused only where this is equal. It must cover the weights' content and every
  // setting that changes keys, values or state. The layout and kvkeep's kernels are covered
  // already; kernels of your own are not, so name them here, with the forms that they store.
  std::string model_identity;
  // The pool, which is never exceeded. So that a step can be aborted, it keeps the state that it
  // began with: a sequence in one needs Layout::StateBytes more than Layout::PeakBytes.
  int64_t kv_cache_bytes = 0;
  Location location;    // Where the pool is, and so every tensor.
  int32_t threads = 1;  // For the CPU's kernels, counting the caller's. It changes no result.
  TierOptions tiers;
  // For quantised layers, from a KvCalibration. Without them, vectors are only rotated, which loses
  // more. If a tier has this model's blocks under other constants, the cache takes those instead.
  std::string kv_constants;

  // These mean what they do in EngineOptions.
  bool enable_prefix_caching = true;
  std::chrono::milliseconds cache_ttl{0};
  std::map<std::string, int64_t> cache_quota_bytes;
  std::string numerics_id;
  std::function<void(std::string_view)> on_notice;  // It must not call the cache.
};

struct SequenceOptions {
  // Sequences share blocks only if both of these are equal.
  std::string tenant;
  std::string cache_salt;
  // Positions at which later prompts are likely to part from this one, such as the end of its
  // system prompt. Layers that see only recent tokens keep cached what a hit there needs, and
  // recurrent layers take a checkpoint.
  std::vector<int32_t> resume_points;
};

struct Allocation {
  SequenceId id{};
  // Tokens that are computed already. Never the last one, whose logits the engine needs.
  int32_t cached_tokens = 0;
  // Those of them that came from below the pool, by the name of the tier.
  std::map<std::string, int32_t> restored_tokens;
};

struct SequenceLength {
  int32_t tokens = 0;
  int32_t computed_tokens = 0;
  // Where its next step should end at the latest: at the next checkpoint, or else at `tokens`. A
  // longer step is as right, but takes no checkpoint there.
  int32_t chunk_end = 0;
};

// One sequence's share of a step: the next of its tokens that are not computed.
struct StepPart {
  SequenceId id{};
  int32_t tokens = 0;  // 0 is up to its `chunk_end`: without recurrent layers, all of them.
};

struct PagedCacheStats {
  int32_t sequences = 0;

  // free + cached + held = capacity.
  int64_t capacity_bytes = 0;
  int64_t free_bytes = 0;
  int64_t cached_bytes = 0;  // Reusable, and held by no sequence.
  int64_t held_bytes = 0;
  int64_t checkpoint_bytes = 0;  // The part of the last two that is checkpoints.

  // Totals since the start.
  int64_t computed_tokens = 0;
  int64_t prefix_cache_queries = 0;  // Tokens given to Allocate.
  int64_t prefix_cache_hits = 0;     // Those of them that were cached.

  std::vector<TierStats> tiers;  // Those that are on, the fastest first.
};

class SharedCore;

class PagedCache {
 public:
  // Reserves the memory, and opens the tiers. The cache does not survive fork(): in the child, its
  // calls fail with kUnavailable.
  static Result<std::unique_ptr<PagedCache>> Create(const Layout& layout,
                                                    const PagedCacheOptions& options);

  PagedCache(const PagedCache&) = delete;
  PagedCache& operator=(const PagedCache&) = delete;
  ~PagedCache();  // Closes.

  const Layout& layout() const;

  // Starts a sequence from the longest prefix of `tokens` that the pool or a tier has. It waits for
  // slow tiers no longer than the compute that they save, plus `tiers.timeout`.
  Result<Allocation> Allocate(std::span<const Token> tokens, const SequenceOptions& options = {});

  // Adds tokens to be computed, such as one that was just sampled.
  Status Extend(SequenceId id, std::span<const Token> tokens);

  // A sequence that shares all that is computed. Whichever writes to a shared block copies it.
  Result<SequenceId> Fork(SequenceId id);

  // Its full blocks stay cached. If it is in a step, they are let go when that ends.
  Status Free(SequenceId id);

  Result<SequenceLength> Length(SequenceId id) const;

  // Reserves blocks for the step, evicting cached ones as needed. If held blocks leave no room it
  // fails with kOverloaded and reserves nothing: free a sequence, or take fewer tokens. Until the
  // step ends, its sequences cannot be extended, forked or put in another step. On a GPU, its
  // kernels run on `stream`, a cudaStream_t.
  Result<PagedStep> BeginStep(std::span<const StepPart> parts, void* stream = nullptr);

  // Waits until the slow tiers have every committed block, and have finished every erasure. Fails
  // with kUnavailable at the timeout. A full disk chooses among a sequence's blocks when it is
  // freed.
  Status Flush(std::chrono::milliseconds timeout = std::chrono::seconds(30));

  // Erases a tenant's blocks in every tier, for good, within five seconds. Its sequences go on, but
  // leave nothing behind.
  Result<ErasureReport> Erase(const std::string& tenant);

  // Forgets every block in the pool and the RAM tier.
  Status ResetPrefixCache();

  Result<PagedCacheStats> stats() const;

  // Waits for calls under way, frees every sequence, writes out what the tiers lack, and gives up
  // the memory and the disk folder. Later calls fail with kUnavailable.
  void Close();

 private:
  friend struct PagedCacheFactory;

  explicit PagedCache(std::shared_ptr<SharedCore> shared);

  const std::shared_ptr<SharedCore> shared_;
};

}  // namespace kvkeep
