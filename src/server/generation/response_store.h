// The responses that clients ask the server to keep, so that a later request can name one in place
// of its history. Each holds only its own turn, so a conversation takes memory in proportion to its
// length. Each tenant has a fixed part of the memory. Thread-safe.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "lib/base/instant.h"

namespace kvkeep {

// The texts are the API's own, and mean nothing here.
struct StoredResponse {
  std::string id;
  std::string previous_id;  // Empty for the first of a conversation.
  std::string input;
  std::string output;
  std::string envelope;  // All else that the client was sent.
};

class ResponseStore {
 public:
  // Who asked for a response, and when.
  struct Origin {
    std::string tenant;
    uint64_t erasure_epoch = 0;
    Instant received_at;
  };

  // A response is kept for `ttl` after its last use; 0 is for ever. A tenant's responses go when
  // `epoch_of` it changes.
  ResponseStore(int64_t bytes_per_tenant, std::chrono::milliseconds ttl,
                std::function<uint64_t(std::string_view)> epoch_of);

  // Keeps nothing of a request that came before an erasure. The least recently used make room, and
  // a conversation's turns go last first, since each needs all those before it.
  void Add(const Origin& origin, StoredResponse response, Instant now);

  // Null if the tenant has none of that id. It counts as a use.
  std::shared_ptr<const StoredResponse> Find(const std::string& tenant, std::string_view id,
                                             Instant now);
  bool Delete(const std::string& tenant, std::string_view id, Instant now);

  void Erase(const std::string& tenant, Instant now);
  // Frees what has expired, and what another server has erased.
  void Sweep(Instant now);

  // For when the tenants have changed. Those that are not among `tenants` lose their responses.
  void Repartition(const std::set<std::string>& tenants, int64_t bytes_per_tenant, Instant now);

  int64_t bytes() const;

 private:
  struct Entry {
    std::shared_ptr<const StoredResponse> response;
    Instant used_at;
  };

  // One tenant's.
  struct Partition {
    const StoredResponse* Use(std::string_view id, Instant now);
    void Remove(std::list<Entry>::iterator entry);

    std::list<Entry> by_use;  // The least recent first.
    std::map<std::string_view, std::list<Entry>::iterator> by_id;
    int64_t bytes = 0;
    uint64_t erasure_epoch = 0;
    Instant erased_at = Instant::min();
  };

  // Needs the lock. It has nothing that is erased or expired.
  Partition& PartitionOf(const std::string& tenant, Instant now);

  std::atomic<int64_t> bytes_per_tenant_;
  const std::chrono::milliseconds ttl_;
  const std::function<uint64_t(std::string_view)> epoch_of_;
  mutable std::mutex mutex_;
  std::map<std::string, Partition> partitions_;
};

}  // namespace kvkeep
