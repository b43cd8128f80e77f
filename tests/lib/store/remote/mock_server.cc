#include "lib/store/remote/mock_server.h"

#include <fmt/format.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep::remote {
namespace {

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int NewSocket() { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Listener::Listener() : socket_(NewSocket()) {
  sockaddr_in address = Loopback(0);
  socklen_t size = sizeof address;
  KVKEEP_CHECK(bind(socket_, reinterpret_cast<sockaddr*>(&address), size) == 0);
  getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size);
  port_ = ntohs(address.sin_port);
}

Listener::~Listener() { close(socket_); }

std::string Listener::url(const std::string& login) const {
  return fmt::format("redis://{}127.0.0.1:{}", login, port_);
}

MockServer::MockServer(std::function<void(int)> serve) {
  KVKEEP_CHECK(listen(socket(), SOMAXCONN) == 0);
  acceptor_ = std::thread([this, serve = std::move(serve)] {
    std::vector<std::pair<int, std::thread>> clients;
    for (int client = 0; (client = accept4(socket(), nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      ++num_connections_;
      clients.emplace_back(client, [&serve, client] {
        serve(client);
        shutdown(client, SHUT_RDWR);
      });
    }
    for (auto& [client, thread] : clients) {
      shutdown(client, SHUT_RDWR);
      thread.join();
      close(client);
    }
  });
}

MockServer::~MockServer() {
  shutdown(socket(), SHUT_RDWR);
  acceptor_.join();
}

bool SendAll(int socket, std::string_view bytes) {
  return send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

std::string ReceiveSome(int socket) {
  std::string bytes(64 << 10, '\0');
  bytes.resize(std::max<ssize_t>(0, recv(socket, bytes.data(), bytes.size(), 0)));
  return bytes;
}

void WaitForHangUp(int socket) {
  pollfd hang_up{.fd = socket, .events = POLLRDHUP};
  poll(&hang_up, 1, -1);
}

std::function<void(int)> Answering(Answer answer) {
  return [answer = std::move(answer)](int client) {
    ReplyParser parser;
    const ReplyParser::Handler respond = [&](const Reply& command) {
      const bool about_cluster = command.elements.at(0).text == "CLUSTER";
      SendAll(client, about_cluster ? "-ERR no cluster\r\n" : answer(command.elements));
    };
    for (std::string bytes; !(bytes = ReceiveSome(client)).empty();) {
      KVKEEP_CHECK(parser.Feed(bytes, respond));
    }
  };
}

std::function<void(int)> Proxying(int port, std::function<bool(int, std::string_view)> relay) {
  return [port, relay = std::move(relay)](int client) {
    const int server = NewSocket();
    const sockaddr_in address = Loopback(port);
    bool open = connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
    std::array<pollfd, 2> sockets{{{client, POLLIN}, {server, POLLIN}}};
    while (open && poll(sockets.data(), sockets.size(), -1) > 0) {
      const bool is_request = sockets[0].revents != 0;
      const std::string bytes = ReceiveSome(is_request ? client : server);
      open = !bytes.empty() && (is_request ? SendAll(server, bytes) : relay(client, bytes));
    }
    close(server);
  };
}

}  // namespace kvkeep::remote
