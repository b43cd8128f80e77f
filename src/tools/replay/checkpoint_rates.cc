#include "tools/replay/checkpoint_rates.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <utility>

#include "lib/base/check.h"
#include "lib/engine/factory.h"
#include "lib/manager/kv_manager.h"

namespace kvkeep {
namespace {

// With no tier and no kernel, nothing reads or writes a block.
class NoDeviceMemory final : public DeviceMemory {
 public:
  void Commit(Slot /*slot*/) override {}
  void Discard(Slot /*slot*/) override {}
  std::span<std::byte> At(Slot /*slot*/) override { return {}; }
  void Copy(Slot /*from*/, Slot /*to*/) override {}
  void Clear(Slot /*slot*/) override {}
  bool Read(std::span<const Slot> /*slots*/, const Reader& /*reader*/) override { return false; }
  bool Write(Slot /*slot*/, const Writer& /*writer*/) override { return false; }
  void Flush() override {}
  void Wipe() override {}
};

// How many of a request's tokens are played.
struct PlayedLengths {
  int32_t prompt = 0;
  int64_t computed = 0;  // With the reply, whose last token is never computed.
};

// A request log says what a later prompt shares of the whole request. Mooncake's format says that
// only of the prompt's full blocks, so a checkpoint past them could never be hit, under any rule.
// Its request therefore ends there, with the one more token that is always computed.
PlayedLengths LengthsOf(const Trace& trace, const TraceRequest& request) {
  if (!trace.from_request_log) {
    const int32_t tokens = std::min(EndOfFullBlocks(trace, request), INT32_MAX - 1) + 1;
    return {tokens, tokens};
  }
  const int32_t prompt = std::max(request.input_tokens, 1);
  return {prompt, int64_t{prompt} + std::max(request.output_tokens - 1, 0)};
}

bool FitsPool(PlayedLengths lengths, const sim::Pool& pool) {
  return lengths.computed <= pool.max_context &&
         pool.layout.PeakBytes(static_cast<int32_t>(lengths.computed), pool.step_tokens) <=
             pool.card_bytes;
}

class CheckpointPlayer {
 public:
  CheckpointPlayer(const Trace& trace, const sim::Pool& pool, CheckpointRule rule,
                   ReplayPolicy policy)
      : trace_(trace),
        pool_(pool),
        // The manager's own rule would take several in each of the trace's blocks, all but one of
        // which no prompt could hit.
        asks_at_each_block_(rule == CheckpointRule::kEveryBlock && !trace.from_request_log &&
                            pool.layout.block_tokens() < trace.block_tokens),
        manager_({.layout = pool.layout, .identity = "replayed", .numerics_id = "replayed"},
                 {.kv_cache_bytes = pool.card_bytes,
                  .evict_by_lru = policy == ReplayPolicy::kLru,
                  .history = HistoryLimitsFor({.kv_cache_bytes = pool.card_bytes * pool.cards}),
                  .checkpoint_rule = asks_at_each_block_ ? CheckpointRule::kRequestEnd : rule},
                 pages_, {}, {.wake = [] {}}) {}

  int64_t HitTokens() {
    int64_t tokens = 0;
    for (const TraceRequest& request : trace_.requests) {
      latest_seconds_ = std::max(latest_seconds_, request.arrival_seconds);
      const PlayedLengths lengths = LengthsOf(trace_, request);
      if (FitsPool(lengths, pool_)) tokens += Play(request, lengths);
    }
    return tokens;
  }

 private:
  // Returns the tokens that hit.
  int32_t Play(const TraceRequest& request, PlayedLengths lengths) {
    manager_.set_time(Instant(std::chrono::round<Instant::duration>(Seconds(latest_seconds_))));
    PrefixQuery query{.tokens = FirstTokens(trace_, request, lengths.prompt)};
    for (int32_t block = 1; asks_at_each_block_ && block <= lengths.prompt / trace_.block_tokens;
         ++block) {
      query.resume_points.push_back(block * trace_.block_tokens);
    }
    const SequenceGroup& group = manager_.Allocate(0, manager_.StartLookup(std::move(query)));
    manager_.AdoptCachedPrefix(group);
    const int32_t hit_tokens = group.sequence().num_computed_tokens();
    Compute(group);
    manager_.RecordPrefill(group);
    for (int32_t position = lengths.prompt; position < lengths.computed; ++position) {
      manager_.Append(group, TokenAt(trace_, request, position));
      Compute(group);
    }
    manager_.Free(group, request.ending);
    return hit_tokens;
  }

  // In the steps that the scheduler would give a request that runs alone.
  void Compute(const SequenceGroup& group) {
    const Sequence& sequence = group.sequence();
    while (sequence.num_remaining_tokens() > 0) {
      const int32_t count =
          std::min(sequence.ChunkEnd() - sequence.num_computed_tokens(), pool_.step_tokens);
      const bool reserved = manager_.Reserve(group, count);
      KVKEEP_CHECK(reserved);
      manager_.Commit(group, count);
    }
  }

  const Trace& trace_;
  const sim::Pool& pool_;
  const bool asks_at_each_block_;
  double latest_seconds_ = 0;
  NoDeviceMemory memory_;
  Pages pages_{memory_};
  KvManager manager_;
};

}  // namespace

Result<CheckpointRates> ReplayCheckpoints(const Trace& trace, const sim::Pool& pool,
                                          std::span<const ReplayPolicy> policies) {
  if (std::ranges::count(policies, ReplayPolicy::kOptimal) > 0) {
    return Fail(ErrorCode::kUnsupported,
                "--policy optimal is no bound for a model with recurrent state, whose blocks and "
                "checkpoints differ in size and need each other; choose lru or default");
  }
  if (trace.block_tokens % pool.layout.block_tokens() != 0) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("checkpoints fall at the ends of blocks of {} tokens (--kv-block-size), "
                    "which must divide the trace's blocks of {}",
                    pool.layout.block_tokens(), trace.block_tokens));
  }
  CheckpointRates rates{.pool = pool};
  rates.too_long = std::ranges::count_if(trace.requests, [&](const TraceRequest& request) {
    return !FitsPool(LengthsOf(trace, request), pool);
  });
  // Each takes seconds on a long trace, and they share nothing that changes.
  std::vector<std::future<CheckpointRate>> plays;
  for (const CheckpointRule rule : kCheckpointRules) {
    for (const ReplayPolicy policy : policies) {
      plays.push_back(std::async(std::launch::async, [&trace, &pool, rule, policy] {
        return CheckpointRate{rule, policy,
                              CheckpointPlayer(trace, pool, rule, policy).HitTokens()};
      }));
    }
  }
  for (std::future<CheckpointRate>& play : plays) rates.results.push_back(play.get());
  return rates;
}

}  // namespace kvkeep
