#include "simulator/event_check.h"

#include <algorithm>

#include "lib/cache/block_keys.h"
#include "lib/events/prefix_tree.h"

namespace kvkeep {

EventCheck::EventCheck(const ModelInfo& info, std::set<std::string> tenants,
                       const FakeStorage* disk, Coverage& coverage)
    : model_key_(ModelKey(info.identity, info.numerics_id, info.layout, info.kv_constants)),
      disk_(disk),
      coverage_(coverage),
      scratch_(info.layout, 0, no_memory_, MakeLruPolicy()),
      index_(std::move(tenants)) {}

void EventCheck::Learn(const std::string& tenant, const std::string& salt,
                       std::span<const Token> path) {
  if (!index_.tenants()->contains(tenant)) return;
  if (!salt.empty() && !salt.starts_with(kKvEventsSaltPrefix)) return;
  path = path.first(path.size() - path.size() % scratch_.layout().block_tokens());
  const auto begins = [](std::span<const Token> whole, std::span<const Token> start) {
    return std::ranges::mismatch(start, whole).in1 == start.end();
  };
  std::set<std::vector<Token>>& paths = scopes_[{tenant, salt}].paths;
  if (std::ranges::any_of(paths, [&](const auto& known) { return begins(known, path); })) return;
  std::erase_if(paths, [&](const auto& known) { return begins(path, known); });
  paths.emplace(path.begin(), path.end());
}

void EventCheck::Restart(bool may_lose_tokens) {
  index_.blocks.clear();
  is_complete_ = is_complete_ && !may_lose_tokens;
  has_restarted_ = true;
}

void EventCheck::Check(const KvManager& manager, Instant now) {
  Keyring& keyring = manager.tiers().keyring();
  std::set<uint64_t> expected;
  for (auto& [names, scope] : scopes_) {
    const auto& [tenant, salt] = names;
    const Digest name = keyring.NameOf(tenant);
    if (!keyring.Knows(name) || keyring.UnconfirmedPeriod(name, now)) continue;
    if (const auto owner = keyring.Current(name); std::exchange(scope.owner, owner) != owner) {
      scope.sequences.clear();
    }
    for (const std::vector<Token>& path : scope.paths) {
      if (!scope.sequences.contains(path)) {
        std::vector<Token> prompt = path;
        prompt.push_back(0);  // The last token is never a hit.
        const CacheScope root{RootKey(model_key_, scope.owner->tenant_key(), salt)};
        scope.sequences.try_emplace(path, scratch_, root, std::move(prompt));
      }
      CheckPath(scope.sequences.at(path), scope, manager, expected);
    }
  }
  for (const auto& [hash, block] : index_.blocks) {
    EXPECT_TRUE(expected.contains(hash)) << "a block is announced, and cannot hit";
    ++coverage_["announced blocks in medium " +
                std::to_string(static_cast<int>(*block.media.begin()))];
  }
  if (std::exchange(has_restarted_, false) && is_complete_) {
    coverage_["blocks announced after a restart"] += std::ssize(index_.blocks);
  }
}

void EventCheck::CheckPath(const Sequence& sequence, Scope& scope, const KvManager& manager,
                           std::set<uint64_t>& expected) {
  const std::vector<LayerGroup>& groups = scratch_.layout().groups();
  const auto full = std::ranges::find(groups, AttentionSpan{}, &LayerGroup::span);
  const int32_t blocks = sequence.LongestPrefix(
      [&](const BlockKey& key) { return !MediaOf(key, scope, manager).empty(); });
  for (int32_t index = 0; index < blocks; ++index) {
    const Digest& key = sequence.chain_keys()[index];
    if (!expected.insert(EventHashOf(key)).second) continue;
    const auto found = index_.blocks.find(EventHashOf(key));
    if (found == index_.blocks.end()) {
      EXPECT_FALSE(is_complete_) << "a block can hit, and is not announced";
      continue;
    }
    const auto prefix = sequence.tokens().first(size_t{1} * (index + 1) * sequence.block_tokens());
    EXPECT_TRUE(std::ranges::equal(found->second.prefix, prefix));
    if (full == groups.end()) continue;
    const auto group = static_cast<int32_t>(full - groups.begin());
    EXPECT_EQ(found->second.media, MediaOf(GroupKey(key, group), scope, manager));
  }
}

std::set<KvMedium> EventCheck::MediaOf(const BlockKey& key, Scope& scope,
                                       const KvManager& manager) const {
  std::set<KvMedium> media;
  if (manager.pool().Find(key)) media.insert(KvMedium::kPool);
  RamStore* ram = manager.tiers().ram();
  if (ram != nullptr && ram->pool().Find(key)) media.insert(KvMedium::kRam);
  if (disk_ == nullptr) return media;
  const auto [id, is_new] = scope.disk_ids.try_emplace(key);
  if (is_new) id->second = scope.owner->NameOf(key).id;
  if (disk_->blocks.contains(id->second)) media.insert(KvMedium::kDisk);
  return media;
}

}  // namespace kvkeep
