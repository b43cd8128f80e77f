// The way from a store into the pool: finds blocks, and reads and verifies them on I/O threads.
// Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lib/store/load.h"
#include "lib/store/task_queue.h"
#include "lib/store/tier_link.h"

namespace kvkeep {

class TierReader {
 public:
  // Only Start needs the queue.
  TierReader(TierLink& link, std::unique_ptr<TaskQueue> queue, int64_t batch_bytes);

  // False for a while after a fault.
  bool usable() const;

  // Learns of an erasure by another server. Waits for the store, until the deadline at most.
  void RecheckSecrets(std::span<const Digest> tenant_names, Deadline deadline);

  // Which of `keys` the tier has; none if it is not usable. Waits only for a store on a network.
  std::vector<bool> Contains(const Owner& owner, std::span<const BlockKey> keys, Deadline deadline,
                             Recency recency = Recency::kRenew);

  // The same for blocks that are staged or stored under their names.
  std::vector<bool> Contains(std::span<const BlockName> names, Deadline deadline, Recency recency);

  // As in BlockStore. A fault is reported.
  void Renew(const Owner& owner, std::span<const BlockKey> keys, Deadline deadline);

  // As in BlockStore, on the caller's thread. False after a fault, which is reported.
  bool ReadInto(std::span<const BlockName> names, Deadline deadline,
                const std::function<std::span<std::byte>(size_t, size_t)>& place,
                const std::function<void(size_t, const StoredBlock&)>& found);

  // Wakes the engine when the load ends. Loads are interleaved, so a long one holds no other up.
  void Start(const std::shared_ptr<Load>& load);

 private:
  void AddStored(std::span<const BlockName> names, Deadline deadline, Recency recency,
                 std::vector<bool>& found);
  void Post(const std::shared_ptr<Load>& load);
  void ReadBatch(Load& load, Load::Batch batch);
  void Failed(const Error& error);

  TierLink& link_;
  const size_t batch_bytes_;
  Backoff backoff_;
  std::atomic<int32_t> tasks_ = 0;
  const std::unique_ptr<TaskQueue> queue_;  // Last, so that its tasks end first.
};

}  // namespace kvkeep
