#include "lib/cache/eviction_policy.h"

#include <memory>
#include <utility>
#include <vector>

#include "lib/base/check.h"
#include "lib/base/id_list.h"

namespace kvkeep {
namespace {

class LruPolicy final : public EvictionPolicy {
 public:
  void Add(std::span<const BlockId> chain, std::optional<BlockId> /*parent*/) override {
    for (const BlockId id : chain) order_.PushBack(links_, Index(id));
  }

  void Remove(BlockId id, bool /*used*/) override { order_.Remove(links_, Index(id)); }

  BlockId Victim() override {
    KVKEEP_CHECK(!order_.empty());
    return BlockId{order_.front()};
  }

 private:
  IdList order_;
  std::vector<IdList::Link> links_;
};

// Translates between the pool's blocks and the policy's keys.
class LearnedPolicy final : public EvictionPolicy {
 public:
  LearnedPolicy(std::shared_ptr<TierPolicy> policy, CacheTier tier)
      : policy_(std::move(policy)), tier_(tier) {}

  void Publish(BlockId id, const BlockKey& key) override {
    const KeyId held = policy_->Hold(tier_, DigestHash()(key));
    GrowTo(key_of_, Index(id)) = held;
    GrowTo(block_of_, held) = id;
  }

  void Expect(BlockId id) override { policy_->Expect(key_of_[Index(id)]); }

  void Add(std::span<const BlockId> chain, std::optional<BlockId> /*parent*/) override {
    added_.clear();
    for (const BlockId id : chain) added_.push_back(key_of_[Index(id)]);
    policy_->AddCandidates(tier_, added_);
  }

  void Remove(BlockId id, bool /*used*/) override {
    policy_->RemoveCandidate(tier_, key_of_[Index(id)]);
  }

  void Unpublish(BlockId id, RemovalCause /*cause*/) override {
    policy_->Release(tier_, key_of_[Index(id)]);
  }

  BlockId Victim() override { return block_of_[policy_->Victim(tier_)]; }

 private:
  const std::shared_ptr<TierPolicy> policy_;
  const CacheTier tier_;
  std::vector<KeyId> key_of_;      // [block]
  std::vector<BlockId> block_of_;  // [key]
  std::vector<KeyId> added_;
};

}  // namespace

std::unique_ptr<EvictionPolicy> MakeLruPolicy() { return std::make_unique<LruPolicy>(); }

std::unique_ptr<EvictionPolicy> MakeLearnedPolicy(std::shared_ptr<TierPolicy> policy,
                                                  CacheTier tier) {
  return std::make_unique<LearnedPolicy>(std::move(policy), tier);
}

}  // namespace kvkeep
