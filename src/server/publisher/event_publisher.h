// Publishes an engine's KV events as vLLM does, on a thread of its own. Thread-safe.
//
// It also sends a snapshot, which is AllBlocksCleared and then every block, whenever a subscriber
// may have no other way to learn what the cache holds. Snapshots are ordinary events in the one
// stream, so they need nothing new of a router.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "kvkeep/kv_events.h"
#include "lib/base/descriptor.h"
#include "lib/base/instant.h"
#include "server/publisher/announced_blocks.h"
#include "server/publisher/events_config.h"

namespace kvkeep {

class EventSockets;

struct KvEventLimits {
  std::chrono::milliseconds ttl{0};  // For the replay buffer. 0 is for ever.
  int64_t buffer_bytes = int64_t{64} << 20;
  // When peers' queues hold this, beyond the buffer and two snapshots, every peer is dropped.
  int64_t queued_bytes = int64_t{128} << 20;
  // The least time between two.
  std::chrono::milliseconds snapshot_interval{1000};
  std::chrono::milliseconds replay_interval{1};
};

struct KvEventStats {
  int64_t blocks = 0;  // Announced now, in any medium.
  // Totals since the start.
  int64_t batches = 0;
  int64_t snapshots = 0;
  int64_t replays = 0;
  int64_t overflows = 0;
};

class KvEventPublisher final : public KvEventSink {
 public:
  // No tenant has opted in yet.
  static Result<std::unique_ptr<KvEventPublisher>> Open(const KvEventsConfig& config,
                                                        const KvEventLimits& limits = {});
  ~KvEventPublisher() override;

  const KvEventsConfig& config() const { return config_; }  // With the ports that are in use.
  KvEventStats stats() const;

  void set_tenants(std::set<std::string> tenants);
  std::shared_ptr<const std::set<std::string>> tenants() override;

  // It never waits, since peers can keep the thread busy. Beyond `max_queue_size`, batches join.
  void Publish(KvEventBatch batch) override;

 private:
  KvEventPublisher(std::unique_ptr<EventSockets> sockets, const KvEventLimits& limits,
                   Descriptor wake);

  void Run(const std::stop_token& stop);
  void SendQueued();
  void AnswerReplay();
  void SendSnapshot();
  void Send(std::vector<std::string> payloads);
  void DropPeersIfOverflowing();

  const KvEventsConfig config_;
  const KvEventLimits limits_;
  const Descriptor wake_;

  mutable std::mutex mutex_;  // For the next three.
  std::vector<KvEventBatch> queue_;
  std::shared_ptr<const std::set<std::string>> tenants_;
  KvEventStats shown_stats_;

  // For the thread alone.
  const std::unique_ptr<EventSockets> sockets_;
  AnnouncedBlocks announced_;
  KvEventStats stats_;
  bool wants_snapshot_ = false;
  Instant next_snapshot_;
  Instant next_replay_;
  int64_t largest_burst_bytes_ = 0;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace kvkeep
