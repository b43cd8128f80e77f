#include "lib/cache/block_keys.h"

#include <limits>

#include "lib/base/check.h"

namespace kvkeep {

Digest ModelKey(std::string_view identity, std::string_view numerics_id, const Layout& layout,
                std::string_view kv_constants) {
  Hasher hasher;
  hasher.Add("model", identity).Add("numerics", numerics_id);
  hasher.Add("block_tokens", layout.block_tokens());
  for (const LayerPlacement& layer : layout.layers()) {
    const LayerShape& shape = layer.shape;
    hasher.Add("kv_heads", shape.kv_heads)
        .Add("key_dim", shape.key_dim)
        .Add("value_dim", shape.value_dim)
        .Add("bytes_per_token", shape.bytes_per_token())
        .Add("span_kind", static_cast<int64_t>(shape.span.kind))
        .Add("span_tokens", shape.span.tokens);
    if (shape.format.quantised()) hasher.Add("format", KvFormatName(shape.format));
  }
  for (const StatePlacement& layer : layout.state_layers()) {
    hasher.Add("state_bytes", layer.bytes).Add("state_group", layer.group);
  }
  if (!kv_constants.empty()) hasher.Add("constants", kv_constants);
  return hasher.Finish();
}

Digest RootKey(const Digest& model_key, const Digest& tenant_key, std::string_view cache_salt) {
  return Hasher()
      .Add("model", model_key)
      .Add("tenant", tenant_key)
      .Add("salt", cache_salt)
      .Finish();
}

Digest ChainKey(const Digest& parent, std::span<const Token> tokens) {
  return Hasher().Add("parent", parent).Add("tokens", std::as_bytes(tokens)).Finish();
}

Digest ParentKey(const Digest& root_key, std::span<const Digest> keys, int32_t index,
                 const DropSchedule& schedule) {
  if (index == 0) return root_key;
  const bool follows_first_drop = index * schedule.block_tokens() == schedule.PositionOf(0);
  return follows_first_drop ? schedule.Mark(keys[index - 1]) : keys[index - 1];
}

void ExtendChain(const Digest& root_key, std::span<const Token> tokens, int32_t block_tokens,
                 std::vector<Digest>& keys, const DropSchedule& schedule) {
  for (size_t index = keys.size(); index < tokens.size() / block_tokens; ++index) {
    keys.push_back(ChainKey(ParentKey(root_key, keys, static_cast<int32_t>(index), schedule),
                            tokens.subspan(index * block_tokens, block_tokens)));
  }
}

BlockKey GroupKey(Digest chain_key, int32_t group) {
  // Digests that differ in one byte are as hard to find as equal ones, so this needs no new hash.
  KVKEEP_CHECK(group >= 0 && group <= std::numeric_limits<uint8_t>::max());
  chain_key[0] ^= static_cast<uint8_t>(group);
  return chain_key;
}

std::vector<BlockKey> GroupKeys(std::span<const Digest> chain_keys, const Layout& layout) {
  std::vector<BlockKey> keys;
  for (const Digest& chain_key : chain_keys) {
    for (int32_t group = 0; group < layout.num_groups(); ++group) {
      keys.push_back(GroupKey(chain_key, group));
    }
  }
  return keys;
}

}  // namespace kvkeep
