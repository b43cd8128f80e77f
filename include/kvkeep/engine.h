// The serving loop: continuous batching over a paged, prefix-shared KV cache. The engine owns the
// KV memory and borrows an Executor, which must outlive it.
//
// One thread at a time calls Run, Step or FinishErasures. Every other method is safe from any
// thread, and none of them waits for a step.
//
// A cache hit, a preemption, a draft or the company of other requests never changes a request's
// logits, as long as the executor's do not depend on the shape of a step.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/admission.h"
#include "kvkeep/context_bound.h"
#include "kvkeep/executor.h"
#include "kvkeep/explanation.h"
#include "kvkeep/request.h"
#include "kvkeep/result.h"
#include "kvkeep/tiers.h"

namespace kvkeep {

class KvEventSink;  // In kvkeep/kv_events.h.

enum class EvictionPolicyKind {
  kDefault,  // Learns from the traffic which blocks are used again.
  kLru,
};

struct EngineOptions {
  int64_t kv_cache_bytes = 0;  // The pool, which is never exceeded.
  // The next two are capped at the executor's limits.
  int32_t max_num_seqs = 64;             // Sequences that run at once.
  int32_t max_num_batched_tokens = 512;  // Tokens in one step.
  bool enable_prefix_caching = true;     // Tiers need it.

  AdmissionOptions admission;
  TierOptions tiers;
  // Memory keeps a block this long after its last use, and other tiers after they got it. 0 is for
  // ever.
  std::chrono::milliseconds cache_ttl{0};
  // By tenant: the most that it keeps in the pool and in each tier, apart from blocks in use.
  std::map<std::string, int64_t> cache_quota_bytes;
  // Takes the place of the executor's fingerprint, so that blocks made with other arithmetic hit.
  // Answers may then depend on what was cached. Up to 16 characters.
  std::string numerics_id;
  // Hears what an operator should know, such as a tier's faults. Called from any thread.
  std::function<void(std::string_view)> on_notice;
  ContextBound context_bound;  // For requests that have none of their own.
  EvictionPolicyKind eviction_policy = EvictionPolicyKind::kDefault;
  // Of the pool, and of the RAM tier: the most that all tenants' requests may retain, from 0 to 1.
  double max_retained_share = 0.5;
  bool report_block_ids = false;  // In each Outcome.
  // The most tokens that a step verifies for one reply, as drafted from that request's own text. No
  // logit that a decoder sees depends on it. It is capped at one less than the executor's logit
  // rows, and at 0, which is off, for a model with recurrent layers.
  int32_t num_speculative_tokens = 15;
  KvEventSink* kv_event_sink = nullptr;  // Optional. It must outlive the engine.
};

// Of speculative decoding. Totals since the start.
struct DraftStats {
  int64_t drafts = 0;  // One for each reply that had draft tokens in a step.
  // [position in a draft] Each has `num_speculative_tokens` entries.
  std::vector<int64_t> drafted_tokens;
  std::vector<int64_t> accepted_tokens;
};

// A snapshot, as a plain value.
struct EngineStats {
  int32_t requests_running = 0;
  int32_t requests_waiting = 0;    // Queued or preempted.
  int32_t background_waiting = 0;  // Those of them that are background work.
  bool background_paused = false;  // By the watermark.
  // When the step under way began. Nothing while the engine sleeps in Run.
  std::optional<std::chrono::steady_clock::time_point> busy_since;

  // free + cached + held = capacity.
  int64_t capacity_bytes = 0;
  int64_t free_bytes = 0;
  int64_t cached_bytes = 0;  // Reusable, and held by no request.
  int64_t held_bytes = 0;
  int64_t unfilled_bytes = 0;  // The part of held_bytes for which there is no token yet.

  // Totals since the start.
  int64_t steps = 0;
  int64_t computed_tokens = 0;    // Every token run through the executor, recomputed ones too.
  int64_t recomputed_tokens = 0;  // After a preemption.
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t swaps = 0;                 // Preemptions that ended with blocks coming back from a tier.
  int64_t prefix_cache_queries = 0;  // Prompt tokens, counted when their prefill ends.
  int64_t prefix_cache_hits = 0;     // Those of them that came from the cache.

  std::vector<TierStats> tiers;  // Those that are on, the fastest first.

  // The prompt tokens that were not hits, for every reason. They add up to queries less hits.
  std::map<MissReason, int64_t> missed_tokens;

  int64_t retained_bytes = 0;    // The part of the pool, cached or held, that requests retain.
  int64_t checkpoint_bytes = 0;  // Likewise, the part that is checkpoints of recurrent state.

  DraftStats drafts;  // Rejected tokens are in no other total.
};

class Engine {
 public:
  using Clock = std::chrono::steady_clock;

  // Reserves the memory, and opens the tiers. It starts their threads, but none to call Run.
  static Result<std::unique_ptr<Engine>> Create(Executor& executor, const EngineOptions& options);

  // Unfinished requests end with kCancelled, and blocks that tiers still lack are written out.
  ~Engine();

  // The served context: the model's, or what one request can hold in the cache if that is less.
  int32_t max_model_len() const;
  // The same under another bound than the engine's. 0 if the bound is not valid.
  int32_t max_model_len(const ContextBound& bound) const;

  // As given, but for those that were capped.
  const EngineOptions& options() const;
  const Layout& layout() const;

  // On success, each of the request's decoders gets exactly one Finish; on failure, no call.
  Result<RequestId> Submit(Request request);

  // Says what the request would find in the cache now, and changes nothing there. It needs no
  // decoder. On success `done` is called on the engine's thread, within a step and the tiers'
  // timeout.
  Status Explain(Request request, std::function<void(const Explanation&)> done);

  // Ends forks too. Takes effect before the next step. Does nothing if the request has ended.
  void Cancel(RequestId id);

  // Erases a tenant's blocks in every tier, for good. Its unfinished requests go on, but leave
  // nothing behind. It returns once the erasure is recorded in the state folder. `done` is called
  // on the engine's thread, within a step and five seconds.
  void Erase(const std::string& tenant, std::function<void(const ErasureReport&)> done);

  // The same for every tenant, with those that only a tier knows of.
  void EraseAll(std::function<void(const ErasureReport&)> done);

  // For after the last step: retries, for five seconds, the erasures that a tier has not finished.
  // If it fails, they hold only for engines that have this one's state folder.
  Status FinishErasures();

  // Changes with each erasure of the tenant that this engine makes or hears of from another, and
  // every 30 seconds while it cannot hear of them: a part of the key for anything else that is
  // derived from its prompts.
  uint64_t ErasureEpoch(std::string_view tenant) const;
  // The same, but it first asks the remote tier, which may take the tiers' timeout.
  uint64_t RecheckErasureEpoch(std::string_view tenant);

  // Changes a tenant's entry of `cache_quota_bytes`, but not in options(). 0 or less is no quota.
  // It holds from the next blocks that the tenant caches.
  void SetCacheQuota(std::string_view tenant, int64_t bytes);

  // Forgets every block in the pool and the RAM tier, and then calls `done` on the engine's thread.
  void ResetPrefixCache(std::function<void()> done);

  // As of the last step, but for requests that have arrived since, which count as waiting.
  EngineStats stats() const;

  // Plans, executes and commits one step. Returns false if there was nothing to compute, which
  // may be because requests are waiting for a tier. With tiers, `now` must be the real time.
  bool Step(Clock::time_point now);

  // Steps until `stop` is requested, and sleeps while there is no work.
  void Run(const std::stop_token& stop);

 private:
  friend struct EngineFactory;
  class Loop;

  explicit Engine(std::unique_ptr<Loop> loop);

  std::unique_ptr<Loop> loop_;
};

}  // namespace kvkeep
