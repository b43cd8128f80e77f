// vLLM's two ZeroMQ sockets: one that publishes numbered payloads, and one that replays the latest.
// No call waits for a peer. One thread at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <zmq.hpp>

#include "lib/base/instant.h"
#include "server/publisher/events_config.h"

namespace kvkeep {

class EventSockets {
 public:
  struct ReplayRequest {
    std::string peer;
    uint64_t first = 0;
  };

  EventSockets(KvEventsConfig config, int64_t buffer_bytes)
      : config_(std::move(config)), max_buffer_bytes_(buffer_bytes) {}

  // Opening again drops every peer, and all that waits for it. They reconnect by themselves.
  Status Open();
  bool is_open() const { return open_ != nullptr; }

  // With the ports that were picked for any 0.
  const KvEventsConfig& config() const { return config_; }

  void Send(std::string payload, Instant now);
  void ForgetSentBefore(Instant time);

  // Returns when a peer subscribes, or asks for a replay if `for_replays`; when `descriptor` can be
  // read; or when the time is up.
  void Wait(int descriptor, std::chrono::milliseconds timeout, bool for_replays);

  // Whether a peer has subscribed to the topic since the last call.
  bool TakeSubscriptions();

  // As in vLLM, a malformed one gets no answer.
  std::optional<ReplayRequest> TakeReplayRequest();
  // False if the buffer no longer has all that is asked for.
  bool Replay(const ReplayRequest& request);

  // Of the payloads that are in the buffer or wait for any peer, and of replays' other frames.
  int64_t held_bytes() const { return held_bytes_; }

 private:
  struct Opened {
    zmq::context_t context;
    zmq::socket_t publisher{context, zmq::socket_type::xpub};
    zmq::socket_t replayer{context, zmq::socket_type::router};
  };

  struct Sent {
    zmq::message_t payload;
    Instant at;
  };

  // A message that counts in `held_bytes`, with `extra_bytes`, for as long as any queue has it.
  zmq::message_t Hold(std::string bytes, int64_t extra_bytes);
  void ForgetOldest();

  KvEventsConfig config_;
  const int64_t max_buffer_bytes_;
  std::atomic<int64_t> held_bytes_ = 0;  // Before all that holds a payload.
  std::deque<Sent> buffer_;
  int64_t buffer_bytes_ = 0;
  uint64_t next_number_ = 0;
  std::unique_ptr<Opened> open_;
};

}  // namespace kvkeep
