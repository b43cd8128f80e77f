#include "server/generation/response_cache.h"

#include <boost/pfr/core.hpp>
#include <iterator>
#include <ranges>
#include <span>
#include <type_traits>

namespace kvkeep {
namespace {

constexpr int64_t kEntryBytes = 1024;  // An entry and its generation, before any reply.

Instant Now() { return std::chrono::steady_clock::now(); }

// Adds a value and all that it holds. Lengths and absences go in too, so no two values give the
// same bytes. A type that has no case here, such as a class with private state, does not compile.
template <typename T>
void AddToKey(const T& value, Hasher& key) {
  if constexpr (std::is_same_v<T, DeliveryOptions>) {
    return;
  } else if constexpr (std::is_pointer_v<T>) {
    static_assert(std::is_const_v<std::remove_pointer_t<T>>, "Only a constant's address names it.");
    AddToKey(reinterpret_cast<uintptr_t>(value), key);
  } else if constexpr (std::is_scalar_v<T>) {
    key.Add("scalar", std::as_bytes(std::span(&value, 1)));
  } else if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, std::vector<Token>>) {
    key.Add("bytes", std::as_bytes(std::span(value)));
  } else if constexpr (std::ranges::sized_range<T>) {
    static_assert(!std::is_same_v<T, Json>, "A JSON scalar is a range of itself. Keep its text.");
    AddToKey(std::ranges::size(value), key);
    for (const auto& item : value) AddToKey(item, key);
  } else if constexpr (requires { *value; }) {  // An optional or a smart pointer.
    AddToKey(static_cast<bool>(value), key);
    if (value) AddToKey(*value, key);
  } else if constexpr (requires { value.second; }) {
    AddToKey(value.first, key);
    AddToKey(value.second, key);
  } else {
    boost::pfr::for_each_field(value, [&](const auto& field) { AddToKey(field, key); });
  }
}

}  // namespace

Digest ResponseKey(std::string_view tenant, uint64_t erasure_epoch,
                   const TokenizedRequest& request) {
  Hasher key;
  key.Add("tenant", tenant);
  AddToKey(erasure_epoch, key);
  AddToKey(request, key);
  return key.Finish();
}

ResponseCache::ResponseCache(int64_t capacity_bytes, std::chrono::milliseconds ttl)
    : capacity_bytes_(capacity_bytes),
      ttl_(ttl),
      sweeper_([this](const std::stop_token& stop) { Sweep(stop); }) {}

std::shared_ptr<Generation> ResponseCache::Claim(const Digest& key, const std::string& tenant,
                                                 uint64_t epoch, Instant received_at,
                                                 std::shared_ptr<Generation> fresh, bool replace) {
  const std::scoped_lock lock(mutex_);
  DropExpired();
  if (const auto found = entries_.find(key); found != entries_.end()) {
    if (!replace) {
      by_use_.splice(by_use_.end(), by_use_, found->second.by_use);
      return found->second.generation;
    }
    Remove(found);
  }
  // The epoch alone would not do: a request that was queued during an erasure reads the new one.
  if (const auto erased = erased_at_.find(tenant);
      erased != erased_at_.end() && received_at <= erased->second) {
    return fresh;
  }
  const Entry entry{.generation = fresh,
                    .tenant = tenant,
                    .epoch = epoch,
                    .expires_at = Now() + ttl_,
                    .by_use = by_use_.insert(by_use_.end(), key),
                    .by_age = by_age_.insert(by_age_.end(), key)};
  Grow(entries_.emplace(key, entry).first, kEntryBytes);
  added_.notify_one();
  return fresh;
}

bool ResponseCache::Reserve(const Digest& key, const Generation& generation, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(key);
  return entry != entries_.end() && entry->second.generation.get() == &generation &&
         Grow(entry, bytes);
}

void ResponseCache::Forget(const Digest& key, const Generation& generation) {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(key);
  if (entry != entries_.end() && entry->second.generation.get() == &generation) Remove(entry);
}

void ResponseCache::Erase(const std::string& tenant) {
  const std::scoped_lock lock(mutex_);
  erased_at_[tenant] = Now();
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = entry->second.tenant == tenant ? Remove(entry) : std::next(entry);
  }
}

void ResponseCache::DropErased(const std::function<uint64_t(std::string_view)>& epoch_of) {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, uint64_t> epochs;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const auto [epoch, is_new] = epochs.try_emplace(entry->second.tenant);
    if (is_new) epoch->second = epoch_of(epoch->first);
    entry = entry->second.epoch != epoch->second ? Remove(entry) : std::next(entry);
  }
}

void ResponseCache::Clear() {
  const std::scoped_lock lock(mutex_);
  while (!entries_.empty()) Remove(entries_.begin());
}

int64_t ResponseCache::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

ResponseCache::Entries::iterator ResponseCache::Remove(Entries::iterator entry) {
  bytes_ -= entry->second.bytes;
  by_use_.erase(entry->second.by_use);
  by_age_.erase(entry->second.by_age);
  return entries_.erase(entry);
}

bool ResponseCache::Grow(Entries::iterator entry, int64_t bytes) {
  if (entry->second.bytes + bytes > capacity_bytes_) {
    Remove(entry);
    return false;
  }
  by_use_.splice(by_use_.end(), by_use_, entry->second.by_use);
  // The entry is last now and fits by itself, so it is never the one to go.
  while (bytes_ + bytes > capacity_bytes_) Remove(entries_.find(by_use_.front()));
  entry->second.bytes += bytes;
  bytes_ += bytes;
  return true;
}

void ResponseCache::DropExpired() {
  while (!by_age_.empty() && entries_.at(by_age_.front()).expires_at <= Now()) {
    Remove(entries_.find(by_age_.front()));
  }
}

// Replies are derived from prompts, so they go on time even when no request comes.
void ResponseCache::Sweep(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (added_.wait(lock, stop, [this] { return !entries_.empty(); }) && !stop.stop_requested()) {
    const Instant next = entries_.at(by_age_.front()).expires_at;
    added_.wait_until(lock, stop, next, [] { return false; });
    DropExpired();
  }
}

}  // namespace kvkeep
