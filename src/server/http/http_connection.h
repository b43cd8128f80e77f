// One client's connection, which reads requests and writes their answers in order. Private to the
// HTTP layer, and used only on its I/O thread. Pending operations own it.
#pragma once

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>

#include "lib/tls/tls_session.h"
#include "server/http/http.h"
#include "server/http/http_codec.h"
#include "server/http/http_server.h"
#include "server/http/origin_policy.h"
#include "server/http/tenants.h"
#include "server/http/worker_pool.h"

namespace kvkeep {

class HttpConnection;

// Runs work for callers with no key on the I/O thread: in order, one piece between any two of
// everyone else's, and within a CpuBudget.
class IoPacer {
 public:
  explicit IoPacer(boost::asio::io_context& io) : timer_(io) {}

  // The work is dropped if `owner` has gone by then, and otherwise keeps it alive as it runs.
  void Post(std::weak_ptr<void> owner, std::function<void()> work) {
    waiting_.emplace_back(std::move(owner), std::move(work));
    if (waiting_.size() == 1) AwaitBudget();
  }

 private:
  // For the waits and wakes around a piece of work, which its own time leaves out.
  static constexpr std::chrono::microseconds kOverhead{20};

  void AwaitBudget() {
    timer_.expires_at(budget_.ready_at());
    timer_.async_wait([this](boost::system::error_code error) {
      if (!error) RunOne();
    });
  }

  // It stays in the queue as it runs, so that what it posts does not set the timer too.
  void RunOne() {
    if (const std::shared_ptr<void> owner = waiting_.front().first.lock()) {
      const std::chrono::nanoseconds began_at = CpuTime();
      waiting_.front().second();
      budget_.Charge(CpuTime() - began_at + kOverhead, std::chrono::steady_clock::now());
    }
    waiting_.pop_front();
    while (!waiting_.empty() && waiting_.front().first.expired()) waiting_.pop_front();
    if (!waiting_.empty()) AwaitBudget();
  }

  boost::asio::steady_timer timer_;
  CpuBudget budget_;
  std::deque<std::pair<std::weak_ptr<void>, std::function<void()>>> waiting_;
};

// What the connections of one server share.
struct HttpContext {
  HttpLimits limits;
  OriginPolicy origin_policy;
  std::shared_ptr<const TlsContext> tls;  // Null for plain HTTP.
  // Until the real one comes, nobody has a tenant and no request gets as far as a route.
  HttpService service{
      .format_error = [](int status,
                         std::string_view message) { return ErrorResponse(status, message); },
      .tenant_of = [](const HttpRequest&) { return std::nullopt; }};
  std::optional<TenantShares> connection_shares;
  std::optional<TenantShares> body_shares;  // Jobs release theirs, even as `workers` is destroyed.
  boost::asio::io_context io{1};
  IoPacer pacer{io};
  std::optional<WorkerPool> workers;
  // A handshake takes a millisecond or more, which on the I/O thread would be a gap in each stream.
  std::optional<WorkerPool> handshakes;
  Instant next_tls_warning_at;
  std::unordered_set<std::shared_ptr<HttpConnection>> connections;
  std::list<HttpConnection*> keyless;  // Those that belong to no tenant, the oldest first.
  bool starting = true;
  bool stopping = false;  // A drain has been asked for.
  bool draining = false;  // Its delay is over.

  void Serve(HttpService new_service) {
    service = std::move(new_service);
    connection_shares.emplace(limits.max_connections, service.has_several_tenants);
    body_shares.emplace(limits.max_total_body_bytes, service.has_several_tenants);
    workers.emplace(service.yields_cpu);
    starting = false;
  }

  void StopIfDrained() {
    if (draining && connections.empty()) io.stop();
  }
};

class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(HttpContext& context, boost::asio::ip::tcp::socket socket);

  void Start();
  void LimitIdleTime();  // Sets the deadline of an idle connection, which a drain shortens.
  void RecheckCaller();

 private:
  friend class Responder;

  enum class State {
    kIdle,         // No byte of the next request has come.
    kHandshaking,  // The first bytes have, and begin TLS.
    kReading,      // Some of a request have.
    kHandling,     // A handler has the request.
    kStreaming,    // It has begun a stream.
    kAnswered,     // The answer is whole, and is being written.
    kRefused,      // Likewise, but the request was not read to its end. The rest is discarded.
    kClosed,
  };

  bool AssignTenant(std::optional<std::string> tenant);
  void ReleaseTenant();
  void EvictOldestKeyless();
  void RunPaced(void (HttpConnection::*step)());

  void AwaitInput();
  void OnInput();
  void ReadInput();
  void TakeInput(std::string_view bytes);
  void Parse();
  bool AcceptHead();
  std::optional<HttpResponse> RouteHead();
  bool CountBody();
  void ReleaseBody();
  void Dispatch();
  void RunOnWorker(HttpRequest request, const Responder& responder);
  HttpResponse ErrorFor(const HttpRefusal& refusal) const;
  void Refuse(HttpResponse response);

  // In http_tls.cc.
  void Decrypt(std::string_view received);
  void BeginHandshake(std::string_view received);
  void ContinueHandshake(std::string received);
  void OnDecrypted(const Status& status, std::string_view plain, std::string wire);
  void ReportHandshake(const Error& error);
  bool LacksCertificate();
  void FinishTls();

  void Send(HttpResponse response);
  void BeginStream(int status, HttpHeaders headers, bool is_event_stream);
  void SendStreamBytes(std::string_view bytes);
  bool MarkStreamBroken();
  void EndStream(bool is_whole);
  bool IsBetweenEvents() const;
  void Complete(std::string last_bytes, bool is_whole = true);

  void Write(std::string bytes, bool is_last = false);
  void WriteWire(std::string bytes);
  void WriteSome();
  void OnFlushed();

  void SetDeadline(std::chrono::milliseconds from_now);
  void AwaitDeadline();
  void OnDeadline();

  void Abandon();
  void Close();

  HttpContext& context_;
  boost::asio::ip::tcp::socket socket_;
  State state_ = State::kIdle;
  Instant idle_since_ = std::chrono::steady_clock::now();
  bool awaits_input_ = false;

  std::shared_ptr<TlsSession> tls_;  // From the first byte.
  // While there is one, the session is a worker's, and nothing is read.
  std::optional<uint64_t> handshake_job_;

  // While it is open, it has either the tenant of its last request or an entry in `keyless`.
  std::optional<std::string> tenant_;
  std::optional<std::list<HttpConnection*>::iterator> keyless_entry_;
  int64_t keyless_steps_ = 0;  // Since it last had a tenant.

  std::string input_;
  std::optional<RequestParser> parser_;
  HttpRequest request_;           // Without its body.
  const Route* route_ = nullptr;  // Set once its head is accepted.
  int64_t body_bytes_ = 0;        // This connection's part of `body_shares`.
  Instant received_at_;
  std::optional<std::pair<WorkerPool::Lane, uint64_t>> job_;  // The last that it posted.

  HttpHeaders cors_headers_;
  HttpFraming framing_;
  std::shared_ptr<Responder::Exchange> exchange_;  // While the answer is not whole.
  std::function<void()> on_abandoned_;
  std::function<void()> on_flushed_;
  bool is_event_stream_ = false;
  std::string stream_tail_;  // Its last few bytes.

  std::string writing_;  // Not empty exactly while a write is pending.
  size_t written_bytes_ = 0;
  std::string unsent_;

  // The timer may be set earlier than the deadline, so that a token costs no change of timer.
  boost::asio::steady_timer timer_;
  std::chrono::steady_clock::time_point deadline_;
};

}  // namespace kvkeep
