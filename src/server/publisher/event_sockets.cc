#include "server/publisher/event_sockets.h"

#include <endian.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>
#include <vector>
#include <zmq_addon.hpp>

#include "lib/store/socket/channel.h"

namespace kvkeep {
namespace {

constexpr uint64_t kEndOfReplay = UINT64_MAX;  // -1, in vLLM.
constexpr int64_t kMaxIncomingBytes = 4096;    // A topic, or a number.
constexpr int kMaxQueuedRequests = 16;
constexpr int kMaxSubscriptionsAtOnce = 1024;
constexpr int64_t kFramesInReplay = 4;  // For each batch.
constexpr auto kMore = zmq::send_flags::sndmore | zmq::send_flags::dontwait;

// The bytes behind a message, which the buffer and every peer's queue share.
struct SharedPayload {
  std::string bytes;
  int64_t counted_bytes;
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

// ZeroMQ would take such a path over in silence, and routers would then hear of the wrong cache.
bool IsPathInUse(std::string_view address) {
  if (!address.starts_with(kIpcScheme)) return false;
  const auto path = ipc::AddressOf(address.substr(kIpcScheme.size()));
  return path && ipc::IsInUse(*path);
}

Status Attach(zmq::socket_t& socket, EventEndpoint& endpoint, int send_limit) {
  const auto refuse = [&](std::string_view cause) {
    return Fail(ErrorCode::kUnavailable,
                fmt::format("cannot {} {} for KV events: {}",
                            endpoint.binds ? "listen on" : "connect to", endpoint.address, cause));
  };
  if (endpoint.binds && IsPathInUse(endpoint.address)) {
    return refuse("another program is using it, or this user may not");
  }
  try {
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::sndhwm, send_limit);
    socket.set(zmq::sockopt::rcvhwm, kMaxQueuedRequests);
    socket.set(zmq::sockopt::maxmsgsize, kMaxIncomingBytes);
    socket.set(zmq::sockopt::tcp_keepalive, 1);
    socket.set(zmq::sockopt::ipv6, endpoint.address.starts_with("tcp://["));
    if (!endpoint.binds) {
      // Or events would wait for an absent subscriber, and reach it after their tenant's erasure.
      socket.set(zmq::sockopt::immediate, true);
      socket.connect(endpoint.address);
      return {};
    }
    socket.bind(endpoint.address);
    endpoint.address = socket.get(zmq::sockopt::last_endpoint);
    return {};
  } catch (const zmq::error_t& error) {
    return refuse(error.what());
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

zmq::message_t EventSockets::Hold(std::string bytes, int64_t extra_bytes) {
  const int64_t counted_bytes = std::ssize(bytes) + extra_bytes;
  held_bytes_ += counted_bytes;
  auto* shared = new SharedPayload{std::move(bytes), counted_bytes, held_bytes_};
  const auto release = [](void*, void* hint) {
    const std::unique_ptr<SharedPayload> done(static_cast<SharedPayload*>(hint));
    done->held_bytes -= done->counted_bytes;
  };
  return {shared->bytes.data(), shared->bytes.size(), release, shared};
}

void EventSockets::Send(std::string payload, Instant now) {
  buffer_.push_back({Hold(std::move(payload), 0), now});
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

void EventSockets::Wait(int descriptor, std::chrono::milliseconds timeout, bool for_replays) {
  std::vector<zmq::pollitem_t> items = {{nullptr, descriptor, ZMQ_POLLIN, 0}};
  if (open_) items.push_back({open_->publisher.handle(), 0, ZMQ_POLLIN, 0});
  if (open_ && for_replays) items.push_back({open_->replayer.handle(), 0, ZMQ_POLLIN, 0});
  zmq_poll(items.data(), static_cast<int>(items.size()), timeout.count());
}

// ZeroMQ keeps all that are not taken, whatever the limit. But they must not hold up the events.
bool EventSockets::TakeSubscriptions() {
  bool subscribed = false;
  zmq::message_t change;
  for (int count = 0; open_ && count < kMaxSubscriptionsAtOnce; ++count) {
    if (!open_->publisher.recv(change, zmq::recv_flags::dontwait)) break;
    // A subscription is a 1, and then the start of the topics that are wanted.
    const std::string_view text = change.to_string_view();
    if (text.starts_with('\1') && config_.topic.starts_with(text.substr(1))) subscribed = true;
  }
  return subscribed;
}

std::optional<EventSockets::ReplayRequest> EventSockets::TakeReplayRequest() {
  if (!open_) return std::nullopt;
  std::vector<zmq::message_t> frames;
  uint64_t first = 0;
  const auto count =
      zmq::recv_multipart(open_->replayer, std::back_inserter(frames), zmq::recv_flags::dontwait);
  if (count != 3 || frames[2].size() != sizeof first) return std::nullopt;
  std::memcpy(&first, frames[2].data(), sizeof first);
  return ReplayRequest{frames[0].to_string(), be64toh(first)};
}

bool EventSockets::Replay(const ReplayRequest& request) {
  const auto send = [&](const std::string& topic, uint64_t number, zmq::message_t& payload) {
    open_->replayer.send(zmq::buffer(request.peer), kMore);
    open_->replayer.send(zmq::const_buffer(), kMore);
    SendNumbered(open_->replayer, topic, number, payload);
  };
  const uint64_t first = request.first;
  const uint64_t oldest = next_number_ - buffer_.size();
  int64_t frame_bytes = 0;
  for (uint64_t number = std::max(first, oldest); number < next_number_; ++number) {
    send(config_.topic, number, buffer_[number - oldest].payload);
    frame_bytes += kFramesInReplay * int64_t{sizeof(zmq_msg_t)} + std::ssize(config_.topic);
  }
  // Unlike payloads, those frames are each peer's own. The last to leave its queue counts for all.
  zmq::message_t nothing = Hold("", frame_bytes);
  send("", kEndOfReplay, nothing);
  // A number that has yet to come is from before a restart.
  return first >= oldest && first <= next_number_;
}

}  // namespace kvkeep
