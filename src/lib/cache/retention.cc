#include "lib/cache/retention.h"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace kvkeep {

int32_t RetainPrefix(KvCache& cache, const Sequence& sequence, int32_t prompt_tokens,
                     int32_t max_tokens, Instant until) {
  BlockPool& pool = cache.pool();
  const int32_t block_tokens = cache.layout().block_tokens();
  Sequence later = sequence.Fork();  // As a request that has yet to compute anything sees it.
  later.Release();
  const int32_t end = std::min(std::min(max_tokens, sequence.num_computed_tokens()) / block_tokens,
                               later.num_reusable_blocks());

  std::map<std::pair<int32_t, int32_t>, BlockId, std::greater<>> needed;  // By index and group.
  for (const int32_t blocks : {std::min((prompt_tokens - 1) / block_tokens, end), end}) {
    later.ForEachNeededBlock(blocks, [&](int32_t group, int32_t index, const BlockKey& key) {
      if (const std::optional<BlockId> id = pool.Find(key)) needed[{index, -group}] = *id;
    });
  }
  std::vector<BlockId> chain;
  chain.reserve(needed.size());
  for (const auto& [place, id] : needed) chain.push_back(id);
  pool.Retain(chain, until);

  const int32_t retained = later.LongestPrefix([&](const BlockKey& key) {
    const std::optional<BlockId> id = pool.Find(key);
    return id && pool.retained_until(*id) >= until;
  });
  return std::min(retained, end) * block_tokens;
}

}  // namespace kvkeep
