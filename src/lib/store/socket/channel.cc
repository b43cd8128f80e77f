#include "lib/store/socket/channel.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <string>

namespace kvkeep::ipc {
namespace {

// Room for one descriptor.
struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Result<sockaddr_un> AddressOf(const std::filesystem::path& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.native().size() >= sizeof address.sun_path) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("a socket's path must have from 1 to {} bytes, and {:?} has {}",
                            sizeof address.sun_path - 1, path.native(), path.native().size()));
  }
  std::ranges::copy(path.native(), address.sun_path);
  return address;
}

bool IsInUse(const sockaddr_un& address) {
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
         (errno != ECONNREFUSED && errno != ENOENT);
}

// A message is its length in four bytes, and then its fields.
Status Channel::Send(const Encoder& message, Deadline deadline, const Descriptor* attached) {
  const auto length = static_cast<uint32_t>(message.bytes().size());
  std::string framed(reinterpret_cast<const char*>(&length), sizeof length);
  framed += message.bytes();
  for (size_t sent = 0; sent < framed.size();) {
    iovec rest{framed.data() + sent, framed.size() - sent};
    msghdr header{.msg_iov = &rest, .msg_iovlen = 1};
    Control control;
    if (attached != nullptr && sent == 0) {
      header.msg_control = control.bytes.data();
      header.msg_controllen = control.bytes.size();
      cmsghdr* rights = CMSG_FIRSTHDR(&header);
      *rights = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
      const int number = attached->get();
      std::memcpy(CMSG_DATA(rights), &number, sizeof number);
    }
    const ssize_t done = sendmsg(socket_.get(), &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (done >= 0) {
      sent += done;
    } else if (!WouldBlock()) {
      return FailToDo(ErrorCode::kUnavailable, "send");
    } else if (Status ready = Await(POLLOUT, deadline); !ready) {
      return ready;
    }
  }
  return {};
}

Result<Decoder> Channel::Receive(Deadline deadline, Descriptor* attached) {
  uint32_t length = 0;
  Status status = ReceiveAll({reinterpret_cast<char*>(&length), sizeof length}, deadline, attached);
  if (!status) return Fail(status.error());
  if (length > kMaxMessageBytes) {
    return Fail(ErrorCode::kUnsupported, "it does not speak the protocol of kvkeep store");
  }
  std::string bytes(length, '\0');
  return ReceiveAll(bytes, deadline, nullptr).map([&] { return Decoder(std::move(bytes)); });
}

bool Channel::IsQuiet() const {
  pollfd interest{socket_.get(), POLLIN};
  return poll(&interest, 1, 0) == 0;
}

void Channel::Shutdown() const { shutdown(socket_.get(), SHUT_RDWR); }

// What has arrived is taken even after the deadline, which may have passed for want of a CPU.
Status Channel::ReceiveAll(std::span<char> bytes, Deadline deadline, Descriptor* attached) {
  while (!bytes.empty()) {
    iovec rest{bytes.data(), bytes.size()};
    msghdr header{.msg_iov = &rest, .msg_iovlen = 1};
    Control control;
    if (attached != nullptr) {
      header.msg_control = control.bytes.data();
      header.msg_controllen = CMSG_LEN(sizeof(int));
    }
    const ssize_t done = recvmsg(socket_.get(), &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (done == 0) return Fail(ErrorCode::kUnavailable, "it closed the connection");
    if (done < 0) {
      if (!WouldBlock()) return FailToDo(ErrorCode::kUnavailable, "receive");
      if (Status ready = Await(POLLIN, deadline); !ready) return ready;
      continue;
    }
    bytes = bytes.subspan(done);
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    if (attached != nullptr && rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights), sizeof number);
      *attached = Descriptor(number);
    }
  }
  return {};
}

Status Channel::Await(short events, Deadline deadline) const {
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  if (left.count() <= 0) return Fail(ErrorCode::kUnavailable, "it did not answer in time");
  pollfd interest{socket_.get(), events};
  poll(&interest, 1, static_cast<int>(std::min<int64_t>(left.count(), INT_MAX)));
  return {};
}

}  // namespace kvkeep::ipc
