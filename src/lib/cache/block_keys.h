// The chain of keys that names each block by everything that its bytes depend on.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/token.h"
#include "lib/cache/block.h"
#include "lib/cache/drop_schedule.h"

namespace kvkeep {

// Covers the model, its arithmetic, and how its KV lies in a block.
Digest ModelKey(std::string_view identity, std::string_view numerics_id, const Layout& layout,
                std::string_view kv_constants = {});

// The parent of a sequence's first block. `tenant_key` stands for the tenant until its next
// erasure.
Digest RootKey(const Digest& model_key, const Digest& tenant_key, std::string_view cache_salt);

// Names `tokens` where they follow all that `parent` covers.
Digest ChainKey(const Digest& parent, std::span<const Token> tokens);

// What block `index` follows, given the keys of those before it. The first block that is computed
// after a drop also follows the schedule, so only the blocks before it are shared with everyone.
Digest ParentKey(const Digest& root_key, std::span<const Digest> keys, int32_t index,
                 const DropSchedule& schedule);

// ChainKey of each full block of `tokens` that `keys` does not cover yet.
void ExtendChain(const Digest& root_key, std::span<const Token> tokens, int32_t block_tokens,
                 std::vector<Digest>& keys, const DropSchedule& schedule = {});

// Names one layer group's block of the tokens that `chain_key` ends with.
BlockKey GroupKey(Digest chain_key, int32_t group);

// For each of `chain_keys` in turn, that of every group, of either kind.
std::vector<BlockKey> GroupKeys(std::span<const Digest> chain_keys, const Layout& layout);

}  // namespace kvkeep
