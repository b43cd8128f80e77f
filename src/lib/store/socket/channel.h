// Whole messages over a Unix stream socket, each by a deadline. A failure is final. For one thread
// at a time, apart from Shutdown.
#pragma once

#include <sys/un.h>

#include <cstddef>
#include <filesystem>
#include <span>
#include <utility>

#include "lib/base/descriptor.h"
#include "lib/store/socket/message.h"

namespace kvkeep::ipc {

// Fails if the path is too long for a socket.
Result<sockaddr_un> AddressOf(const std::filesystem::path& path);

// Only a socket that nobody listens on is ours to replace.
bool IsInUse(const sockaddr_un& address);

class Channel {
 public:
  Channel() = default;
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  // A descriptor may go with a message.
  Status Send(const Encoder& message, Deadline deadline, const Descriptor* attached = nullptr);
  Result<Decoder> Receive(Deadline deadline, Descriptor* attached = nullptr);

  // False once the other end has spoken or hung up.
  bool IsQuiet() const;

  // Fails the calls of other threads, now and from now on.
  void Shutdown() const;

 private:
  Status ReceiveAll(std::span<char> bytes, Deadline deadline, Descriptor* attached);
  Status Await(short events, Deadline deadline) const;

  Descriptor socket_;
};

}  // namespace kvkeep::ipc
