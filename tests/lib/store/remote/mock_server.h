// Loopback servers that misbehave on demand. Each owns its sockets and threads.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "lib/store/remote/protocol.h"

namespace kvkeep::remote {

// Holds a free port. By itself, it refuses connections.
class Listener {
 public:
  Listener();
  ~Listener();
  Listener(const Listener&) = delete;

  int socket() const { return socket_; }
  int port() const { return port_; }
  std::string url(const std::string& login = "") const;

 private:
  int socket_;
  int port_;
};

// Runs `serve(socket)` on a thread for each connection, and hangs up when that returns.
class MockServer : public Listener {
 public:
  explicit MockServer(std::function<void(int)> serve);
  ~MockServer();

  int num_connections() const { return num_connections_; }

 private:
  std::atomic<int> num_connections_ = 0;
  std::thread acceptor_;
};

// False once the peer is gone.
bool SendAll(int socket, std::string_view bytes);
// Empty once the peer is gone.
std::string ReceiveSome(int socket);
// Without reading.
void WaitForHangUp(int socket);

// Serves like one node. `answer` gives the bytes for each command but CLUSTER SLOTS.
using Answer = std::function<std::string(const std::vector<Reply>& words)>;
std::function<void(int)> Answering(Answer answer);

// Passes requests on to the server on `port`, and has `relay(socket, bytes)` pass each piece of its
// replies back. It hangs up when that returns false.
std::function<void(int)> Proxying(int port, std::function<bool(int, std::string_view)> relay);

}  // namespace kvkeep::remote
