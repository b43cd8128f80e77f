#include "tools/replay/hit_rates.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <ranges>
#include <set>
#include <tuple>
#include <utility>

#include "lib/base/check.h"
#include "lib/base/id_list.h"
#include "lib/cache/block_pool.h"
#include "lib/cache/eviction_policy.h"
#include "tools/replay/disk_order.h"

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

// A block's number stands for its whole prefix already, so it needs no hashing.
BlockKey KeyOfTraceBlock(TraceBlock block) {
  BlockKey key{};
  std::memcpy(key.data(), &block, sizeof block);
  return key;
}

// A pool, RAM and a disk, in which each of the trace's blocks takes one byte.
class ReplayedTiers {
 public:
  // The pool has room for every block, so a request always fits; its capacity is applied after it.
  ReplayedTiers(const Trace& trace, ReplayPolicy policy, ByTier capacity)
      : trace_(trace),
        capacity_(policy == ReplayPolicy::kOptimal ? ByTier{.pool = capacity.total()} : capacity),
        pool_({1}, static_cast<int64_t>(trace.num_blocks), memory_),
        ram_({1}, capacity_.ram, memory_) {
    if (capacity_.ram > 0) {
      pool_.set_listener([this](BlockId id, RemovalCause) {
        BlockLease copy = ram_.Allocate(0);
        ram_.Publish(copy, pool_.key(id), {});
      });
    }
    if (policy == ReplayPolicy::kOptimal) pool_.set_policy(std::make_unique<OptimalPolicy>(trace));
    if (policy != ReplayPolicy::kDefault) return;
    policy_ = std::make_shared<TierPolicy>();
    policy_->set_doubling_depth(static_cast<double>(kDoublingDepthTokens) / trace.block_tokens);
    pool_.set_policy(MakeLearnedPolicy(policy_, CacheTier::kPool));
    ram_.set_policy(MakeLearnedPolicy(policy_, CacheTier::kRam));
    disk_.set_policy(policy_);
  }

  int64_t written_blocks() const { return written_blocks_; }

  // Adds the tokens that hit to the fastest tier that has each, and returns their count.
  int32_t CountHits(const TraceRequest& request, ByTier& tokens) const {
    int32_t hit_tokens = 0;
    for (int64_t blocks = 0; const TraceBlock block : request.blocks) {
      const BlockKey key = KeyOfTraceBlock(block);
      const bool in_pool = pool_.Find(key).has_value();
      const bool in_ram = !in_pool && ram_.Find(key).has_value();
      if (!in_pool && !in_ram && !disk_.Has(block)) break;
      const int32_t before = std::exchange(hit_tokens, HitTokensOf(trace_, request, ++blocks));
      int64_t& lower = in_ram ? tokens.ram : tokens.disk;
      (in_pool ? tokens.pool : lower) += hit_tokens - before;
    }
    return hit_tokens;
  }

  void Serve(const TraceRequest& request) {
    const std::vector<uint64_t> keys(request.blocks.begin(), request.blocks.end());
    if (policy_) Announce(request, keys);
    BringIntoPool(request.blocks);
    if (capacity_.disk > 0) {
      WriteThrough(request.blocks, policy_ ? policy_->CountWorthWriting(keys) : keys.size());
    }
    pool_.EvictDownTo(capacity_.pool);
  }

 private:
  // A request log's blocks go on into the reply, which nobody has asked for yet.
  void Announce(const TraceRequest& request, std::span<const uint64_t> keys) {
    const size_t asked = trace_.from_request_log
                             ? EndOfFullBlocks(trace_, request) / trace_.block_tokens
                             : keys.size();
    const Instant now(std::chrono::round<Instant::duration>(Seconds(request.arrival_seconds)));
    policy_->Use(keys.first(asked), KeySpan::kWhole, now);
    policy_->Renew(keys, now, {request.ending, request.output_tokens});
  }

  void BringIntoPool(std::span<const TraceBlock> blocks) {
    std::vector<BlockLease> table;
    table.reserve(blocks.size());
    for (const TraceBlock block : blocks) {
      const BlockKey key = KeyOfTraceBlock(block);
      if (const std::optional<BlockId> id = pool_.Find(key)) {
        table.push_back(pool_.Acquire(*id));
        continue;
      }
      pool_.Publish(table.emplace_back(pool_.Allocate(0)), key, {});
      if (const std::optional<BlockId> id = ram_.Find(key)) ram_.Drop(*id);
    }
    // Tail first, as a sequence releases them, so that the policy sees one chain.
    const BlockPool::ChainRelease chain(pool_);
    while (!table.empty()) table.pop_back();
  }

  // The disk gets the first `count` of the blocks, and hears that all of them are in use.
  void WriteThrough(std::span<const TraceBlock> blocks, size_t count) {
    TouchOnDisk(blocks);
    for (const TraceBlock block : blocks.first(std::min<size_t>(count, capacity_.disk))) {
      if (disk_.Has(block)) continue;
      if (disk_.size() == capacity_.disk) disk_.Evict();
      disk_.Add(block, block);
      ++written_blocks_;
    }
    TouchOnDisk(blocks);
  }

  // Backwards, so that a prompt's head outlasts its tail.
  void TouchOnDisk(std::span<const TraceBlock> blocks) {
    for (const TraceBlock block : std::views::reverse(blocks)) {
      if (disk_.Has(block)) disk_.Touch(block);
    }
  }

  const Trace& trace_;
  const ByTier capacity_;
  std::shared_ptr<TierPolicy> policy_;  // Only for kDefault.
  NoBlockMemory memory_;
  BlockPool pool_;
  BlockPool ram_;
  DiskOrder disk_;
  int64_t written_blocks_ = 0;
};

}  // namespace

double TypicalPrefillCost(int32_t tokens) {
  return tokens * (1 + tokens / (2.0 * kDoublingDepthTokens));
}

int32_t HitTokensOf(const Trace& trace, const TraceRequest& request, int64_t blocks) {
  // A server computes a prompt's last token, and so the whole block that holds it.
  if (trace.from_request_log) {
    blocks = std::min<int64_t>(blocks, std::max(request.input_tokens - 1, 0) / trace.block_tokens);
  }
  return static_cast<int32_t>(std::min<int64_t>(blocks * trace.block_tokens, request.input_tokens));
}

HitRate ReplayHitRate(const Trace& trace, ReplayPolicy policy, ByTier capacity_blocks,
                      const PrefillCost& cost) {
  HitRate rate{.policy = policy, .capacity_blocks = capacity_blocks};
  ReplayedTiers tiers(trace, policy, capacity_blocks);
  double saved = 0;
  double whole = 0;
  for (const TraceRequest& request : trace.requests) {
    saved += cost(tiers.CountHits(request, rate.tier_hit_tokens));
    whole += cost(request.input_tokens);
    tiers.Serve(request);
  }
  rate.hit_tokens = rate.tier_hit_tokens.total();
  rate.compute_saved = whole > 0 ? saved / whole : 0;
  rate.written_blocks = tiers.written_blocks();
  return rate;
}

HitRates ReplayHitRates(const Trace& trace, std::span<const ReplayPolicy> policies,
                        std::span<const ByTier> capacities, const PrefillCost& cost) {
  HitRates rates{.policies = {policies.begin(), policies.end()}};
  std::vector<bool> seen(trace.num_blocks);
  for (const TraceRequest& request : trace.requests) {
    const auto unseen =
        std::ranges::find_if(request.blocks, [&](TraceBlock block) { return !seen[block]; });
    rates.input_tokens += request.input_tokens;
    rates.unlimited_hit_tokens += HitTokensOf(trace, request, unseen - request.blocks.begin());
    for (const TraceBlock block : request.blocks) seen[block] = true;
  }
  for (const ByTier& capacity : capacities) {
    for (const ReplayPolicy policy : policies) {
      rates.results.push_back(ReplayHitRate(trace, policy, capacity, cost));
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
