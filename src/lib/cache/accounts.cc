#include "lib/cache/accounts.h"

#include <algorithm>
#include <ranges>

#include "lib/base/check.h"

namespace kvkeep {

void Accounts::Open(BlockId id, const CacheOwner& owner, int64_t bytes) {
  KVKEEP_CHECK(!has_key(id));
  Account& account = accounts_.try_emplace(owner.id, use_nodes_, end_nodes_).first->second;
  account.owner = owner;
  GrowTo(blocks_, Index(id)) = {.account = &account, .bytes = bytes};
}

void Accounts::Cache(BlockId id, Instant used_at) {
  Block& block = blocks_[Index(id)];
  block.cached = true;
  block.account->cached_bytes += block.bytes;
  block.use_order().Insert(id, used_at);
}

void Accounts::Uncache(BlockId id) {
  KVKEEP_CHECK(has_key(id));
  Block& block = blocks_[Index(id)];
  block.cached = false;
  block.account->cached_bytes -= block.bytes;
  block.use_order().Remove(id);
}

void Accounts::Close(BlockId id) {
  SetRetention(id, std::nullopt);
  blocks_[Index(id)].account = nullptr;
}

void Accounts::SetRetention(BlockId id, std::optional<Instant> until) {
  Block& block = blocks_[Index(id)];
  Account& account = *block.account;
  if (block.retained) account.retained.Remove(id);
  if (until) account.retained.Insert(id, *until);
  if (block.retained == until.has_value()) return;

  // A cached block moves to the other order of use, and keeps its time.
  const std::optional<Instant> used = block.cached ? std::optional(used_at(id)) : std::nullopt;
  if (used) Uncache(id);
  block.retained = until.has_value();
  if (used) Cache(id, *used);

  const int64_t change = until ? block.bytes : -block.bytes;
  account.retained_bytes += change;
  retained_bytes_ += change;
  if (until) retaining_[account.owner.id] = &account;
  if (account.retained.empty()) retaining_.erase(account.owner.id);
}

bool Accounts::has_key(BlockId id) const {
  return Index(id) < blocks_.size() && blocks_[Index(id)].account != nullptr;
}

std::optional<Instant> Accounts::retained_until(BlockId id) const {
  return blocks_[Index(id)].retained ? std::optional(end_nodes_.time(id)) : std::nullopt;
}

void Accounts::ForEachDue(Instant cutoff,
                          const std::function<void(BlockId, RemovalCause)>& remove) {
  for (auto& [owner_id, account] : accounts_) {
    for (const TimeOrder* order : {&account.cached, &account.cached_retained}) {
      while (order->HasBefore(cutoff)) remove(order->front(), RemovalCause::kExpired);
    }
    while (account.Exceeds(account.cached_bytes)) {
      const TimeOrder& order = account.cached.empty() ? account.cached_retained : account.cached;
      remove(order.front(), RemovalCause::kOverQuota);
    }
  }
}

void Accounts::ForEachLapsed(Instant now, int64_t limit_bytes,
                             const std::function<void(BlockId)>& end) {
  // `end` may take the account out of the map.
  for (auto next = retaining_.begin(); next != retaining_.end();) {
    const Account& account = *(next++)->second;
    while (account.retained.HasBefore(now) || account.Exceeds(account.retained_bytes)) {
      end(account.retained.front());
    }
  }
  while (retained_bytes_ > limit_bytes) {
    end(std::ranges::max(std::views::values(retaining_), {}, &Account::retained_bytes)
            ->retained.front());
  }
}

BlockId Accounts::RetainedVictim() const {
  KVKEEP_CHECK(!retaining_.empty());
  const Account* largest = std::ranges::max(std::views::values(retaining_), {}, [](Account* each) {
    return each->cached_retained.empty() ? 0 : each->retained_bytes;
  });
  KVKEEP_CHECK(!largest->cached_retained.empty());
  return largest->cached_retained.front();
}

}  // namespace kvkeep
