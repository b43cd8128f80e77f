#include "lib/cache/recurrent_state.h"

#include <algorithm>
#include <utility>

#include "lib/cache/block_keys.h"

namespace kvkeep {

int64_t RecurrentState::BytesToReserve() const {
  const bool in_place = !current_.empty() && !is_shared() && !cache_->options().steps_can_abort;
  return in_place || !next_.empty() ? 0 : cache_->layout().StateBytes();
}

// Rolling checkpoints are evicted last and may never be wanted, so they get only half of the room
// that is neither held nor retained.
bool RecurrentState::CanRoll(const Digest& chain_key) const {
  const BlockPool& pool = cache_->pool();
  // Moving a fork's state to one that is cached would hold more than BytesToReserve has said.
  for (size_t group = 0; is_shared() && group < current_.size(); ++group) {
    if (pool.Find(KeyOf(chain_key, group))) return false;
  }
  const int64_t state_bytes = cache_->layout().StateBytes();
  const bool replaces = !rolling_.empty() && pool.Find(rolling_.back());
  const int64_t rolling_bytes =
      std::max(pool.rolling_bytes() + (replaces ? 0 : state_bytes), state_bytes);
  return 2 * rolling_bytes <= pool.available_bytes() - pool.retained_bytes();
}

void RecurrentState::Reserve(bool keep) {
  if (!next_.empty()) return;
  BlockPool& pool = cache_->pool();
  const Layout& layout = cache_->layout();
  if (BytesToReserve() > 0 ||
      (keep && has_key() && layout.StateBytes() <= pool.available_bytes())) {
    for (auto group = std::ssize(layout.groups()); group < layout.num_groups(); ++group) {
      next_.push_back(pool.Allocate(SizeClassOf(layout, static_cast<int32_t>(group), 0)));
    }
    return;
  }
  // A checkpoint for which there is no room goes down to the tiers, before its bytes change.
  for (const BlockLease& lease : current_) {
    pool.Drop(lease.id(), keep ? RemovalCause::kEvicted : RemovalCause::kDropped);
  }
  is_being_written_ = true;
}

void RecurrentState::Commit(const BlockLease& parent) {
  is_being_written_ = false;
  if (next_.empty()) return;
  // Steps that can abort take turns between two states, which spares clearing one at each.
  const bool reusable = cache_->options().steps_can_abort && !has_key() && !is_shared();
  current_.swap(next_);
  if (!reusable) LetGo(next_, parent);
}

void RecurrentState::Publish(const Digest& chain_key, const CacheOwner& owner,
                             const CheckpointTraits& traits) {
  BlockPool& pool = cache_->pool();
  const bool rolls = traits.kind == CheckpointKind::kRolling;
  Leases outdated = TakeRolling();
  for (const BlockLease& lease : outdated) pool.Drop(lease.id());
  // A step is about to need a second state, and so this one need not be cleared.
  if (rolls && next_.empty()) next_ = std::move(outdated);

  const bool is_new = !pool.Find(KeyOf(chain_key, current_.size() - 1));
  for (size_t group = 0; group < current_.size(); ++group) {
    pool.Publish(current_[group], KeyOf(chain_key, group), owner);
    if (rolls) rolling_.push_back(KeyOf(chain_key, group));
  }
  if (is_new || !rolls) Describe(current_, traits);  // Another's checkpoint stays what it is.
}

bool RecurrentState::KeepRolling(const CheckpointTraits& traits, const BlockLease& parent) {
  BlockPool& pool = cache_->pool();
  const std::vector<BlockKey> keys = std::exchange(rolling_, {});
  const auto is_present = [&](const BlockKey& key) { return pool.Find(key).has_value(); };
  if (keys.empty() || !std::ranges::all_of(keys, is_present)) return false;
  Leases leases;
  for (const BlockKey& key : keys) leases.push_back(pool.Acquire(*pool.Find(key)));
  Describe(leases, traits);
  LetGo(leases, parent);
  return true;
}

void RecurrentState::Adopt(const Digest& chain_key, const CheckpointTraits& traits) {
  BlockPool& pool = cache_->pool();
  for (size_t group = 0; group < cache_->layout().state_groups().size(); ++group) {
    current_.push_back(pool.Acquire(*pool.Find(KeyOf(chain_key, group))));
  }
  Describe(current_, traits);
}

bool RecurrentState::Pin() {
  if (!has_key()) return false;
  for (const BlockLease& lease : current_) pinned_.push_back(lease.Share());
  return true;
}

int64_t RecurrentState::BytesFreedByUnpin() const {
  const BlockPool& pool = cache_->pool();
  int64_t bytes = 0;
  for (const BlockLease& lease : pinned_) {
    if (pool.holders(lease.id()) == 1) bytes += pool.bytes(lease.id());
  }
  return bytes;
}

void RecurrentState::Release(const BlockLease& parent) {
  next_.clear();
  LetGo(current_, parent);
  is_being_written_ = false;
  for (const BlockLease& lease : TakeRolling()) cache_->pool().Drop(lease.id());
}

void RecurrentState::ShareWith(RecurrentState& fork) const {
  for (const BlockLease& lease : current_) fork.current_.push_back(lease.Share());
  fork.is_being_written_ = is_being_written_;
}

bool RecurrentState::has_key() const {
  return std::ranges::any_of(
      current_, [this](const BlockLease& lease) { return cache_->pool().has_key(lease.id()); });
}

bool RecurrentState::is_shared() const {
  return std::ranges::any_of(
      current_, [this](const BlockLease& lease) { return cache_->pool().holders(lease.id()) > 1; });
}

BlockKey RecurrentState::KeyOf(const Digest& chain_key, size_t state_group) const {
  return GroupKey(chain_key, static_cast<int32_t>(cache_->layout().groups().size() + state_group));
}

// Forgets the rolling checkpoint, and returns it if it is whole and nobody else has a use for it.
RecurrentState::Leases RecurrentState::TakeRolling() {
  BlockPool& pool = cache_->pool();
  const std::vector<BlockKey> keys = std::exchange(rolling_, {});
  Leases leases;
  bool is_spare = true;
  for (const BlockKey& key : keys) {
    const std::optional<BlockId> id = pool.Find(key);
    if (!id || !pool.is_rolling(*id)) continue;
    is_spare = is_spare && pool.holders(*id) == 0 && !pool.retained_until(*id);
    leases.push_back(pool.Acquire(*id));
  }
  if (is_spare && leases.size() == keys.size()) return leases;
  // Nobody would replace it now, so it must not stay among the last to be evicted.
  for (const BlockLease& lease : leases) {
    pool.Describe(lease.id(), {.kind = CheckpointKind::kSparse},
                  pool.key(lease.id()) == keys.back());
  }
  return {};
}

void RecurrentState::Describe(const Leases& leases, const CheckpointTraits& traits) {
  for (const BlockLease& lease : leases) {
    cache_->pool().Describe(lease.id(), traits, /*is_last=*/&lease == &leases.back());
  }
}

void RecurrentState::LetGo(Leases& leases, const BlockLease& parent) {
  if (leases.empty()) return;
  const BlockPool::ChainRelease chain(cache_->pool());
  while (!leases.empty()) leases.pop_back();
  parent.Share().Reset();  // A block that stays held is the parent of those released before it.
}

}  // namespace kvkeep
