// Generations that a repeat of their request may join, whether they are under way or have ended.
// Bounded in bytes and in age. Thread-safe.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "lib/base/digest.h"
#include "lib/base/instant.h"
#include "server/generation/request.h"

namespace kvkeep {

class Generation;

// Equal for requests that get the same answer. It covers every field of the request but its
// DeliveryOptions, and finds them by reflection, so a new one is in the key from the day that it is
// added. It holds only within this process.
Digest ResponseKey(std::string_view tenant, uint64_t erasure_epoch,
                   const TokenizedRequest& request);

class ResponseCache {
 public:
  // `ttl` counts from when a generation is added; hits do not extend it.
  ResponseCache(int64_t capacity_bytes, std::chrono::milliseconds ttl);

  // Returns the generation that has the key: `fresh`, unless there was one and `replace` is false.
  // `fresh` is not kept if its request was received before its tenant's last erasure. `epoch` is
  // the tenant's erasure epoch, as it is in the key.
  std::shared_ptr<Generation> Claim(const Digest& key, const std::string& tenant, uint64_t epoch,
                                    Instant received_at, std::shared_ptr<Generation> fresh,
                                    bool replace);

  // Makes room for more of a generation. False if it is gone, or would not fit by itself.
  bool Reserve(const Digest& key, const Generation& generation, int64_t bytes);
  void Forget(const Digest& key, const Generation& generation);

  void Erase(const std::string& tenant);
  // Frees those that no key can name any more, since their tenant's epoch has changed.
  void DropErased(const std::function<uint64_t(std::string_view)>& epoch_of);
  void Clear();

  int64_t bytes() const;

 private:
  struct Entry {
    std::shared_ptr<Generation> generation;
    std::string tenant;
    uint64_t epoch = 0;
    int64_t bytes = 0;
    Instant expires_at;
    std::list<Digest>::iterator by_use;
    std::list<Digest>::iterator by_age;
  };

  using Entries = std::map<Digest, Entry>;

  Entries::iterator Remove(Entries::iterator entry);
  bool Grow(Entries::iterator entry, int64_t bytes);
  void DropExpired();
  void Sweep(const std::stop_token& stop);

  const int64_t capacity_bytes_;
  const std::chrono::milliseconds ttl_;
  mutable std::mutex mutex_;
  std::condition_variable_any added_;
  Entries entries_;
  std::list<Digest> by_use_;  // The least recent first.
  std::list<Digest> by_age_;
  std::map<std::string, Instant> erased_at_;  // By tenant.
  int64_t bytes_ = 0;
  std::jthread sweeper_;
};

}  // namespace kvkeep
