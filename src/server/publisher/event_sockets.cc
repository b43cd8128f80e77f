#include "server/publisher/event_sockets.h"

#include <endian.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>
#include <zmq_addon.hpp>

namespace kvkeep {
namespace {

constexpr uint64_t kEndOfReplay = UINT64_MAX;  // -1, in vLLM.
constexpr int64_t kMaxIncomingBytes = 4096;    // A topic, or a number.
constexpr int kMaxQueuedRequests = 16;
constexpr auto kMore = zmq::send_flags::sndmore | zmq::send_flags::dontwait;

// The bytes behind a message, which the buffer and every peer's queue share.
struct SharedPayload {
  std::string bytes;
  std::atomic<int64_t>& held_bytes;
};

// Sends the three frames that both sockets end with. A peer whose queue is full loses them all.
void SendNumbered(zmq::socket_t& socket, const std::string& topic, uint64_t number,
                  zmq::message_t& payload) {
  const uint64_t big_endian = htobe64(number);
  zmq::message_t share;
  share.copy(payload);
  socket.send(zmq::buffer(topic), kMore);
  socket.send(zmq::const_buffer(&big_endian, sizeof big_endian), kMore);
  socket.send(share, zmq::send_flags::dontwait);
}

Status Attach(zmq::socket_t& socket, EventEndpoint& endpoint, int send_limit) {
  try {
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::sndhwm, send_limit);
    socket.set(zmq::sockopt::rcvhwm, kMaxQueuedRequests);
    socket.set(zmq::sockopt::maxmsgsize, kMaxIncomingBytes);
    socket.set(zmq::sockopt::tcp_keepalive, 1);
    socket.set(zmq::sockopt::ipv6, endpoint.address.starts_with("tcp://["));
    if (!endpoint.binds) {
      socket.connect(endpoint.address);
      return {};
    }
    socket.bind(endpoint.address);
    endpoint.address = socket.get(zmq::sockopt::last_endpoint);
    return {};
  } catch (const zmq::error_t& error) {
    return Fail(ErrorCode::kUnavailable, fmt::format("cannot {} {} for KV events: {}",
                                                     endpoint.binds ? "listen on" : "connect to",
                                                     endpoint.address, error.what()));
  }
}

}  // namespace

Status EventSockets::Open() {
  open_.reset();  // It returns once the ports are free.
  std::unique_ptr<Opened> opened;
  try {
    opened = std::make_unique<Opened>();
  } catch (const zmq::error_t& error) {
    return Fail(ErrorCode::kIo, fmt::format("cannot make sockets for KV events: {}", error.what()));
  }
  // Subscribers cannot tell an XPUB socket from a PUB, and it tells us of each one that comes.
  opened->publisher.set(zmq::sockopt::xpub_verbose, 1);
  Status attached = Attach(opened->publisher, config_.endpoint, config_.hwm);
  if (attached && !config_.replay_endpoint.address.empty()) {
    attached = Attach(opened->replayer, config_.replay_endpoint, 2 * (config_.buffer_steps + 1));
  }
  if (attached) open_ = std::move(opened);
  return attached;
}

void EventSockets::Send(std::string payload, Instant now) {
  held_bytes_ += std::ssize(payload);
  auto* shared = new SharedPayload{std::move(payload), held_bytes_};
  const auto release = [](void*, void* hint) {
    const std::unique_ptr<SharedPayload> done(static_cast<SharedPayload*>(hint));
    done->held_bytes -= std::ssize(done->bytes);
  };
  buffer_.push_back({{shared->bytes.data(), shared->bytes.size(), release, shared}, now});
  buffer_bytes_ += static_cast<int64_t>(buffer_.back().payload.size());
  if (open_) SendNumbered(open_->publisher, config_.topic, next_number_, buffer_.back().payload);
  ++next_number_;
  const int64_t steps = config_.replay_endpoint.address.empty() ? 0 : config_.buffer_steps;
  while (std::ssize(buffer_) > steps || buffer_bytes_ > max_buffer_bytes_) ForgetOldest();
}

void EventSockets::ForgetSentBefore(Instant time) {
  while (!buffer_.empty() && buffer_.front().at < time) ForgetOldest();
}

void EventSockets::ForgetOldest() {
  buffer_bytes_ -= static_cast<int64_t>(buffer_.front().payload.size());
  buffer_.pop_front();
}

void EventSockets::Wait(int descriptor, std::chrono::milliseconds timeout) {
  std::vector<zmq::pollitem_t> items = {{nullptr, descriptor, ZMQ_POLLIN, 0}};
  if (open_) {
    items.push_back({open_->publisher.handle(), 0, ZMQ_POLLIN, 0});
    items.push_back({open_->replayer.handle(), 0, ZMQ_POLLIN, 0});
  }
  zmq_poll(items.data(), static_cast<int>(items.size()), timeout.count());
}

// One message from each socket, so that no peer holds up the events.
EventSockets::Asked EventSockets::AnswerPeers(const std::function<void()>& catch_up) {
  Asked asked;
  if (!open_) return asked;
  // A subscription is a 1, and then the start of the topics that are wanted.
  if (zmq::message_t change; open_->publisher.recv(change, zmq::recv_flags::dontwait)) {
    const std::string_view text = change.to_string_view();
    asked.snapshot = text.starts_with('\1') && config_.topic.starts_with(text.substr(1));
  }
  std::vector<zmq::message_t> frames;
  uint64_t first = 0;
  if (zmq::recv_multipart(open_->replayer, std::back_inserter(frames), zmq::recv_flags::dontwait) ==
          3 &&
      frames[2].size() == sizeof first) {
    std::memcpy(&first, frames[2].data(), sizeof first);
    catch_up();
    if (!Replay(frames[0], be64toh(first))) asked.snapshot = true;
    ++asked.replays;
  }
  return asked;
}

bool EventSockets::Replay(const zmq::message_t& peer, uint64_t first) {
  const auto send = [&](const std::string& topic, uint64_t number, zmq::message_t& payload) {
    open_->replayer.send(zmq::const_buffer(peer.data(), peer.size()), kMore);
    open_->replayer.send(zmq::const_buffer(), kMore);
    SendNumbered(open_->replayer, topic, number, payload);
  };
  const uint64_t oldest = next_number_ - buffer_.size();
  for (uint64_t number = std::max(first, oldest); number < next_number_; ++number) {
    send(config_.topic, number, buffer_[number - oldest].payload);
  }
  zmq::message_t nothing;
  send("", kEndOfReplay, nothing);
  // A number that has yet to come is from before a restart.
  return first >= oldest && first <= next_number_;
}

}  // namespace kvkeep
