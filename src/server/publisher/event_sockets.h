// vLLM's two ZeroMQ sockets: one that publishes numbered payloads, and one that replays the latest.
// No call waits for a peer. One thread at a time.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>
#include <zmq.hpp>

#include "lib/base/instant.h"
#include "server/publisher/events_config.h"

namespace kvkeep {

class EventSockets {
 public:
  // What peers have asked for.
  struct Asked {
    bool snapshot = false;  // One has subscribed, or lacks what the buffer no longer has.
    int64_t replays = 0;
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

  // Returns when a peer has something to say, `descriptor` can be read, or the time is up.
  void Wait(int descriptor, std::chrono::milliseconds timeout);
  // Calls `catch_up` between a request and its replay, which so has nothing erased before it.
  Asked AnswerPeers(const std::function<void()>& catch_up);

  // Of the payloads that are in the buffer, or wait for any peer.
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

  // False if the buffer no longer has them all.
  bool Replay(const zmq::message_t& peer, uint64_t first);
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
