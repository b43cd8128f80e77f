// The time that the block pool takes for a block, against the size of the pool. The pool is full,
// and so is the default policy's memory of evicted keys. See docs/internals/eviction.md.
#include <fmt/format.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "lib/base/instant.h"
#include "lib/cache/block_pool.h"

namespace kvkeep {
namespace {

constexpr uint64_t kTurnBlocks = 16;
constexpr uint64_t kTimedChats = 20'000;

template <typename Work>
double Nanoseconds(const Work& work) {
  const Instant start = std::chrono::steady_clock::now();
  work();
  return Seconds(std::chrono::steady_clock::now() - start).count() * 1e9;
}

class Chats {
 public:
  // With no policy, it is LRU.
  Chats(int64_t blocks, std::shared_ptr<TierPolicy> policy)
      : policy_(std::move(policy)),
        pool_({1}, blocks, memory_,
              policy_ ? MakeLearnedPolicy(policy_, CacheTier::kPool) : MakeLruPolicy()) {}

  int64_t evictions() const { return pool_.evictions(); }

  // A new chat's first turn, and then the second turn of any that may be in the pool still.
  void Next() {
    Serve(++chats_, kTurnBlocks);
    Serve(chats_ - random_() % (pool_.capacity_bytes() / kTurnBlocks), 2 * kTurnBlocks);
  }

 private:
  void Serve(uint64_t chat, uint64_t blocks) {
    const Instant now{std::chrono::milliseconds(chats_)};
    pool_.set_time(now);
    numbers_.clear();
    for (uint64_t index = 0; index < blocks; ++index) {
      numbers_.push_back((chat * 2 * kTurnBlocks + index) * 0xD6E8FEB86659FD93);
    }
    if (policy_) policy_->Use(numbers_, KeySpan::kWhole, now);
    for (const uint64_t number : numbers_) {
      BlockKey key{};
      std::memcpy(key.data(), &number, sizeof number);
      const std::optional<BlockId> id = pool_.Find(key);
      table_.push_back(id ? pool_.Acquire(*id) : pool_.Allocate(0));
      if (!id) pool_.Publish(table_.back(), key, {});
    }
    if (policy_) policy_->Renew(numbers_, now);
    const BlockPool::ChainRelease chain(pool_);
    while (!table_.empty()) table_.pop_back();
  }

  const std::shared_ptr<TierPolicy> policy_;
  std::vector<uint64_t> numbers_;
  NoBlockMemory memory_;
  BlockPool pool_;
  std::vector<BlockLease> table_;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed)
  uint64_t chats_ = 0;
};

double PoolNanoseconds(int64_t blocks, std::shared_ptr<TierPolicy> policy) {
  Chats chats(blocks, std::move(policy));
  while (chats.evictions() < 2 * blocks + 200'000) chats.Next();
  return Nanoseconds([&] {
           for (uint64_t chat = 0; chat < kTimedChats; ++chat) chats.Next();
         }) /
         (kTimedChats * 3 * kTurnBlocks);
}

// The control: a constant amount of work, which the CPU's caches alone make slower with size.
double ReadNanoseconds(int64_t blocks) {
  constexpr int kReads = 2'000'000;
  const std::vector<BlockKey> keys(blocks, BlockKey{1});
  volatile uint64_t at = 0;
  return Nanoseconds([&] {
           for (int read = 0; read < kReads; ++read) {
             at = at * 6364136223846793005 + keys[(at >> 32) * blocks >> 32][0];
           }
         }) /
         kReads;
}

}  // namespace
}  // namespace kvkeep

int main() {
  fmt::print("Nanoseconds to find a block, hit or evict for it, and release it\n");
  fmt::print("{:>10} {:>8} {:>8} {:>16}\n", "blocks", "lru", "default", "one random read");
  for (int64_t blocks = 10'000; blocks <= 1'000'000; blocks *= 10) {
    const double lru = kvkeep::PoolNanoseconds(blocks, nullptr);
    const double learned = kvkeep::PoolNanoseconds(blocks, std::make_shared<kvkeep::TierPolicy>());
    fmt::print("{:>10} {:>8.0f} {:>8.0f} {:>16.0f}\n", blocks, lru, learned,
               kvkeep::ReadNanoseconds(blocks));
    std::fflush(stdout);
  }
}
