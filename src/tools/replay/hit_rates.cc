#include "tools/replay/hit_rates.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include "lib/base/check.h"
#include "lib/base/id_list.h"
#include "lib/cache/block_pool.h"
#include "lib/cache/eviction_policy.h"

namespace kvkeep {
namespace {

constexpr int kDefaultCapacityCount = 8;

// Belady's rule, which knows the future and so bounds the other policies: it evicts the block whose
// next use is furthest away, and the deepest among equals. It must be given each of the trace's
// requests in turn, as one chain.
class OptimalPolicy final : public EvictionPolicy {
 public:
  explicit OptimalPolicy(const Trace& trace) {
    std::vector<size_t> next_use(trace.num_blocks, SIZE_MAX);
    for (size_t request = trace.requests.size(); request-- > 0;) {
      for (const TraceBlock block : trace.requests[request].blocks) {
        next_uses_.push_back(std::exchange(next_use[block], request));
      }
    }
  }

  void Add(std::span<const BlockId> chain, std::optional<BlockId> /*parent*/) override {
    KVKEEP_CHECK(chain.size() <= next_uses_.size());
    size_t depth = chain.size();
    for (const BlockId id : chain) {
      GrowTo(entries_, Index(id)) = order_.emplace(next_uses_.back(), --depth, id).first;
      next_uses_.pop_back();
    }
  }

  void Remove(BlockId id, bool /*used*/) override { order_.erase(entries_[Index(id)]); }
  BlockId Victim() override { return std::get<BlockId>(*order_.rbegin()); }

 private:
  using Order = std::set<std::tuple<size_t, size_t, BlockId>>;  // By next use, then by depth.

  // For each block of each request, the next request that has it. Those to come first are last.
  std::vector<size_t> next_uses_;
  Order order_;
  std::vector<Order::iterator> entries_;  // [block]
};

std::unique_ptr<EvictionPolicy> MakeReplayPolicy(ReplayPolicy policy, const Trace& trace,
                                                 const std::shared_ptr<TierPolicy>& learned) {
  if (policy == ReplayPolicy::kOptimal) return std::make_unique<OptimalPolicy>(trace);
  return learned ? MakeLearnedPolicy(learned, CacheTier::kPool) : MakeLruPolicy();
}

// A block's number stands for its whole prefix already, so it needs no hashing.
BlockKey KeyOfTraceBlock(TraceBlock block) {
  BlockKey key{};
  std::memcpy(key.data(), &block, sizeof block);
  return key;
}

// Of a request that finds the blocks that `has` accepts.
template <typename Has>
int64_t HitTokensOf(const Trace& trace, const TraceRequest& request, const Has& has) {
  int64_t blocks = std::ranges::find_if_not(request.blocks, has) - request.blocks.begin();
  // A server computes a prompt's last token, and so the whole block that holds it.
  if (trace.from_request_log) {
    blocks = std::min<int64_t>(blocks, std::max(request.input_tokens - 1, 0) / trace.block_tokens);
  }
  return std::min<int64_t>(blocks * trace.block_tokens, request.input_tokens);
}

}  // namespace

int64_t ReplayHitTokens(const Trace& trace, ReplayPolicy policy, int64_t capacity_blocks) {
  // The pool has room for every block, so a request always fits; the capacity is applied after it.
  NoBlockMemory memory;
  const auto learned = policy == ReplayPolicy::kDefault ? std::make_shared<TierPolicy>() : nullptr;
  if (learned)
    learned->set_doubling_depth(static_cast<double>(kDoublingDepthTokens) / trace.block_tokens);
  BlockPool pool({1}, static_cast<int64_t>(trace.num_blocks), memory,
                 MakeReplayPolicy(policy, trace, learned));
  int64_t hit_tokens = 0;
  std::vector<BlockLease> table;
  for (const TraceRequest& request : trace.requests) {
    hit_tokens += HitTokensOf(trace, request, [&](TraceBlock block) {
      return pool.Find(KeyOfTraceBlock(block)).has_value();
    });
    if (learned) {
      const std::vector<uint64_t> keys(request.blocks.begin(), request.blocks.end());
      const Instant now(std::chrono::round<Instant::duration>(Seconds(request.arrival_seconds)));
      learned->Use(keys, KeySpan::kWhole, now);
      learned->Renew(keys, now, {request.ending, request.output_tokens});
    }
    for (const TraceBlock block : request.blocks) {
      const BlockKey key = KeyOfTraceBlock(block);
      if (const std::optional<BlockId> id = pool.Find(key)) {
        table.push_back(pool.Acquire(*id));
      } else {
        pool.Publish(table.emplace_back(pool.Allocate(0)), key, {});
      }
    }
    {
      // Tail first, as a sequence releases them, so that the policy sees one chain.
      const BlockPool::ChainRelease chain(pool);
      while (!table.empty()) table.pop_back();
    }
    pool.EvictDownTo(capacity_blocks);
  }
  return hit_tokens;
}

HitRates ReplayHitRates(const Trace& trace, std::span<const ReplayPolicy> policies,
                        std::span<const int64_t> capacities) {
  HitRates rates{.policies = {policies.begin(), policies.end()}};
  std::vector<bool> seen(trace.num_blocks);
  for (const TraceRequest& request : trace.requests) {
    rates.input_tokens += request.input_tokens;
    rates.unlimited_hit_tokens +=
        HitTokensOf(trace, request, [&](TraceBlock block) -> bool { return seen[block]; });
    for (const TraceBlock block : request.blocks) seen[block] = true;
  }
  for (const int64_t capacity : capacities) {
    for (const ReplayPolicy policy : policies) {
      rates.results.push_back({policy, capacity, ReplayHitTokens(trace, policy, capacity)});
    }
  }
  return rates;
}

std::vector<int64_t> DefaultCapacities(const Trace& trace) {
  std::vector<int64_t> capacities;
  for (auto capacity = static_cast<int64_t>(std::bit_floor(std::max<size_t>(trace.num_blocks, 1)));
       capacity > 0 && capacities.size() < kDefaultCapacityCount; capacity /= 2) {
    capacities.insert(capacities.begin(), capacity);
  }
  return capacities;
}

}  // namespace kvkeep
