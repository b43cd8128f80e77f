#include "server/http/http_server.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <boost/asio/post.hpp>
#include <list>
#include <set>
#include <utility>
#include <vector>

#include "server/http/http_connection.h"

namespace kvkeep {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

class HttpServer::Listener {
 public:
  explicit Listener(const HttpLimits& limits) { context.limits = limits; }

  Status Bind(const std::string& name, uint16_t wanted_port) {
    const bool bracketed = name.starts_with('[') && name.ends_with(']');
    host = bracketed ? name.substr(1, name.size() - 2) : name;
    port = wanted_port;
    error_code error;
    std::set<asio::ip::address> addresses;
    for (const auto& entry : tcp::resolver(context.io).resolve(host, "0", error)) {
      addresses.insert(entry.endpoint().address());
    }
    // A name may have an address that this machine lacks, as `localhost` has where IPv6 is off.
    for (const auto& address : addresses) {
      error = BindAddress(address);
      if (error == asio::error::address_in_use) return CannotListen(error);
    }
    if (endpoints_.empty()) return CannotListen(error);
    for (Endpoint& endpoint : endpoints_) AwaitClients(endpoint);
    return {};
  }

  void Drain(std::chrono::milliseconds delay) {
    if (std::exchange(context.stopping, true)) return;
    if (delay.count() == 0) return StopAccepting();
    delay_.expires_after(delay);
    delay_.async_wait([this](error_code) { StopAccepting(); });
  }

  HttpContext context;
  std::string host;
  uint16_t port = 0;
  bool loopback = true;

 private:
  // So that a flood of connections does not keep the I/O thread from those that it has.
  static constexpr int kAcceptBatch = 16;

  // One for each address of the host.
  struct Endpoint {
    tcp::acceptor acceptor;
    asio::steady_timer pause;
  };

  Status CannotListen(error_code error) const {
    return Fail(ErrorCode::kIo,
                fmt::format("cannot listen on {} port {}: {}", host, port, error.message()));
  }

  error_code BindAddress(const asio::ip::address& address) {
    const tcp::endpoint local(address, port);
    tcp::acceptor acceptor(context.io);
    error_code error;
    if (acceptor.open(local.protocol(), error) ||
        acceptor.set_option(tcp::acceptor::reuse_address(true), error) ||
        acceptor.non_blocking(true, error) || acceptor.bind(local, error) ||
        acceptor.listen(asio::socket_base::max_listen_connections, error)) {
      return error;
    }
    port = acceptor.local_endpoint().port();
    loopback = loopback && address.is_loopback();
    endpoints_.push_back({std::move(acceptor), asio::steady_timer(context.io)});
    return {};
  }

  // Returns false if it had to leave clients waiting.
  bool AcceptClients(Endpoint& endpoint, int most) {
    for (int i = 0; i < most; ++i) {
      error_code error;
      tcp::socket socket = endpoint.acceptor.accept(error);
      if (error) return error == asio::error::would_block;
      std::make_shared<HttpConnection>(context, std::move(socket))->Start();
    }
    return true;
  }

  void AwaitClients(Endpoint& endpoint) {
    if (context.draining) return;
    endpoint.acceptor.async_wait(asio::socket_base::wait_read, [this, &endpoint](error_code) {
      if (context.draining || AcceptClients(endpoint, kAcceptBatch)) return AwaitClients(endpoint);
      if (!std::exchange(warned_, true)) {
        spdlog::warn("Clients must wait to connect; the limit on open files may be too low");
      }
      // The socket stays readable, so trying again at once would spin.
      endpoint.pause.expires_after(std::chrono::milliseconds(50));
      endpoint.pause.async_wait([this, &endpoint](error_code) { AwaitClients(endpoint); });
    });
  }

  void StopAccepting() {
    for (Endpoint& endpoint : endpoints_) {
      // Those in the backlog believe that they are connected.
      AcceptClients(endpoint, asio::socket_base::max_listen_connections);
      endpoint.acceptor.close();
    }
    context.draining = true;
    for (const auto& connection : context.connections) connection->LimitIdleTime();
    context.StopIfDrained();
  }

  std::list<Endpoint> endpoints_;
  asio::steady_timer delay_{context.io};
  bool warned_ = false;
};

Result<std::unique_ptr<HttpServer>> HttpServer::Bind(const std::string& host, uint16_t port,
                                                     const HttpLimits& limits) {
  auto listener = std::make_unique<Listener>(limits);
  if (Status bound = listener->Bind(host, port); !bound) return Fail(bound.error());
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(listener)));
}

HttpServer::HttpServer(std::unique_ptr<Listener> listener) : listener_(std::move(listener)) {}

HttpServer::~HttpServer() = default;

uint16_t HttpServer::port() const { return listener_->port; }

bool HttpServer::is_loopback() const { return listener_->loopback; }

std::string HttpServer::url() const {
  const std::string& host = listener_->host;
  const bool ipv6 = host.find(':') != std::string::npos;
  return fmt::format("{}://{}:{}", listener_->context.tls ? "https" : "http",
                     ipv6 ? "[" + host + "]" : host, port());
}

void HttpServer::set_origin_policy(OriginPolicy policy) {
  listener_->context.origin_policy = std::move(policy);
}

void HttpServer::set_tls(std::shared_ptr<const TlsContext> tls) {
  listener_->context.tls = std::move(tls);
  listener_->context.handshakes.emplace(/*lowers_slow_jobs=*/true);
}

void HttpServer::Run() {
  listener_->context.io.run();
  if (listener_->context.workers) listener_->context.workers->Stop();
}

void HttpServer::Serve(HttpService service) {
  asio::post(listener_->context.io, [this, service = std::move(service)]() mutable {
    listener_->context.Serve(std::move(service));
  });
}

void HttpServer::RecheckCallers(bool has_several_tenants) {
  asio::post(listener_->context.io, [&context = listener_->context, has_several_tenants] {
    if (context.starting) return;
    context.connection_shares->set_has_several_tenants(has_several_tenants);
    context.body_shares->set_has_several_tenants(has_several_tenants);
    // A copy, since a connection that closes takes itself out.
    for (const auto& each : std::vector(context.connections.begin(), context.connections.end())) {
      each->RecheckCaller();
    }
  });
}

void HttpServer::Drain(std::chrono::milliseconds delay) {
  asio::post(listener_->context.io, [this, delay] { listener_->Drain(delay); });
}

void HttpServer::Abort() { listener_->context.io.stop(); }

}  // namespace kvkeep
