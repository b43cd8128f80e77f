#include <memory>
#include <vector>

#include "lib/base/check.h"
#include "lib/cache/eviction_policy.h"
#include "lib/cache/id_list.h"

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

}  // namespace

std::unique_ptr<EvictionPolicy> MakeLruPolicy() { return std::make_unique<LruPolicy>(); }

}  // namespace kvkeep
