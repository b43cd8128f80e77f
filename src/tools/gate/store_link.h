// The gate's side of a `kvkeep store`: each tenant's token and epoch, and erasure. It asks the
// store again for every request, so that an erasure made elsewhere counts at once. Thread-safe.
//
// The store is the only record of epochs. Until it has answered for a tenant, the epoch is random,
// because any other could be one that was erased.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>

#include "kvkeep/store.h"
#include "lib/base/instant.h"
#include "lib/store/task_queue.h"
#include "server/http/tenants.h"
#include "tools/gate/tenant_scope.h"

namespace kvkeep {

class StoreLink {
 public:
  // The longest that a request waits for the store. None waits for a store that is known to fail.
  static constexpr std::chrono::milliseconds kPatience{100};

  // Waits a few seconds at most for the store's first answers.
  StoreLink(std::unique_ptr<Store> store, const Tenants& tenants);

  TenantScope ScopeOf(const Tenant& tenant, const Digest& key);

  // `done` runs on another thread, once no new request can have the old salt.
  Status Erase(const std::string& tenant, std::function<void(const Result<ErasureReport>&)> done);

  bool is_reachable() const;

 private:
  struct Owner {
    std::string name;
    int64_t quota_bytes = 0;
    std::optional<OwnerToken> token;
    int64_t least_epoch = 0;  // One below it has been erased, even if the store forgets that.
    std::string random_epoch;
    // Counts of requests for a fresh token.
    uint64_t asked = 0;
    uint64_t answered = 0;
    bool is_queued = false;
  };

  void Run(const std::stop_token& stop);
  Owner& OwnerOf(const Tenant& tenant);
  Owner& NextToRefresh();
  void Refresh(Owner& owner, std::unique_lock<std::mutex>& lock);
  Result<ErasureReport> EraseNow(const std::string& tenant);

  std::unique_ptr<Store> store_;
  TenantShares waiting_erasures_;

  mutable std::mutex mutex_;  // Guards all down to the threads.
  std::condition_variable_any changed_;
  std::map<std::string, Owner> owners_;  // None is ever taken out.
  std::deque<Owner*> wanted_;            // By a request.
  std::deque<Owner*> unknown_;           // Not yet asked for since the start.
  std::optional<Instant> asking_since_;
  bool is_failing_ = false;

  std::unique_ptr<TaskQueue> eraser_ = MakeThreadQueue(Lane::kWrites);
  std::jthread refresher_;
};

}  // namespace kvkeep
