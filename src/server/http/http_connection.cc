#include "server/http/http_connection.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <boost/asio/dispatch.hpp>
#include <exception>
#include <tuple>
#include <utility>

namespace kvkeep {

namespace asio = boost::asio;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

// Closing a socket with unread input resets it, and the client could lose the refusal.
constexpr std::chrono::seconds kLinger{5};
// Enough for a head to arrive, and show its key, however many others have none.
constexpr int64_t kUnpacedSteps = 4;
constexpr size_t kReadBytes = 64 << 10;

namespace {

HttpRefusal TooManyConnections(const HttpLimits& limits) {
  return {503, fmt::format("This caller is at its share of the server's limit of {} connections.",
                           limits.max_connections)};
}

bool IsProbe(const HttpRequest& request) {
  return request.path == "/health" || request.path == "/ready";
}

// Enough of `bytes` to show whether they end in an empty line.
std::string Tail(std::string_view bytes) {
  return std::string(bytes.substr(bytes.size() - std::min<size_t>(bytes.size(), 3)));
}

}  // namespace

class Responder::Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(HttpContext& context, std::weak_ptr<HttpConnection> connection, std::string tenant)
      : context(context), connection(std::move(connection)), tenant(std::move(tenant)) {}

  // Calls `action(connection)` on the I/O thread, unless the exchange is over by then.
  template <typename Action>
  void WhileOpen(Action action) {
    asio::dispatch(context.io, [self = shared_from_this(), action = std::move(action)]() mutable {
      if (auto open = self->connection.lock()) action(*open);
    });
  }

  // Runs `job`, which is to answer, on a worker. Only a lack of memory should make it throw.
  uint64_t OnWorker(const WorkerPool::Lane& lane, std::function<void()> job) {
    return context.workers->Post(lane, [self = shared_from_this(), job = std::move(job)] {
      try {
        if (!self->abandoned) job();
      } catch (const std::exception&) {
        Responder(self).Send(self->context.service.format_error(500, "The request failed."));
      }
    });
  }

  HttpContext& context;
  std::weak_ptr<HttpConnection> connection;  // For the I/O thread. Reset when the exchange is over.
  const std::string tenant;
  std::atomic<bool> abandoned = false;
};

void Responder::Send(HttpResponse response) const {
  exchange_->WhileOpen(
      [response = std::move(response)](HttpConnection& c) mutable { c.Send(std::move(response)); });
}

void Responder::SendFromWorker(std::function<HttpResponse()> format) const {
  exchange_->OnWorker(WorkerPool::Lane::ForReply(exchange_->tenant),
                      [self = *this, format = std::move(format)] { self.Send(format()); });
}

void Responder::BeginEvents(HttpHeaders headers) const {
  headers.emplace_back("Content-Type", "text/event-stream; charset=utf-8");
  headers.emplace_back("Cache-Control", "no-cache");
  BeginRelay(200, std::move(headers), /*is_event_stream=*/true);
}

void Responder::BeginRelay(int status, HttpHeaders headers, bool is_event_stream) const {
  exchange_->WhileOpen([status, headers = std::move(headers), is_event_stream](HttpConnection& c) {
    c.BeginStream(status, headers, is_event_stream);
  });
}

void Responder::Relay(std::string bytes) const {
  if (bytes.empty()) return;  // An empty chunk would end the stream.
  exchange_->WhileOpen([bytes = std::move(bytes)](HttpConnection& c) { c.SendStreamBytes(bytes); });
}

void Responder::EndRelay(bool is_whole) const {
  exchange_->WhileOpen([is_whole](HttpConnection& c) { c.EndStream(is_whole); });
}

void Responder::OnceFlushed(std::function<void()> callback) const {
  exchange_->WhileOpen([callback = std::move(callback)](HttpConnection& c) {
    if (c.writing_.empty()) return callback();
    c.on_flushed_ = callback;
  });
}

void Responder::OnAbandoned(std::function<void()> callback) const {
  asio::dispatch(exchange_->context.io, [exchange = exchange_, callback = std::move(callback)] {
    if (exchange->abandoned) callback();
    if (auto open = exchange->connection.lock()) open->on_abandoned_ = callback;
  });
}

HttpConnection::HttpConnection(HttpContext& context, asio::ip::tcp::socket socket)
    : context_(context), socket_(std::move(socket)), timer_(context.io, Clock::time_point::max()) {}

void HttpConnection::Start() {
  context_.connections.insert(shared_from_this());
  error_code error;
  if (socket_.non_blocking(true, error) ||
      socket_.set_option(asio::ip::tcp::no_delay(true), error)) {
    return Close();
  }
  LimitIdleTime();
  // Where no key is asked for, the tenant is known before any request, unless TLS comes first.
  if (!AssignTenant(context_.tls ? std::nullopt : context_.service.tenant_of({}))) {
    Refuse(ErrorFor(TooManyConnections(context_.limits)));
  }
  AwaitInput();
  EvictOldestKeyless();
}

// Returns false, and leaves it keyless, if the tenant has its share of connections already.
bool HttpConnection::AssignTenant(std::optional<std::string> tenant) {
  if (tenant ? tenant == tenant_ : keyless_entry_.has_value()) return true;
  ReleaseTenant();
  tenant_ = std::move(tenant);
  if (tenant_ && context_.connection_shares->Take(*tenant_, 1)) {
    keyless_steps_ = 0;
    return true;
  }
  const bool over_share = tenant_.has_value();
  ReleaseTenant();
  keyless_entry_ = context_.keyless.insert(context_.keyless.end(), this);
  return !over_share;
}

void HttpConnection::ReleaseTenant() {
  if (tenant_) context_.connection_shares->Release(*tenant_, 1);
  if (keyless_entry_) context_.keyless.erase(*keyless_entry_);
  tenant_.reset();
  keyless_entry_.reset();
}

// Refusing the newcomer instead would let callers with no key lock out those who have one.
void HttpConnection::EvictOldestKeyless() {
  while (std::ssize(context_.keyless) > context_.limits.max_keyless_connections) {
    const auto oldest = context_.keyless.front()->shared_from_this();
    if (oldest->state_ == State::kIdle) oldest->ReadInput();  // Its key may have arrived just now.
    if (!oldest->tenant_) oldest->Close();
  }
}

// A connection that has shown no key gets only a few steps before it must wait for the pacer.
void HttpConnection::RunPaced(void (HttpConnection::*step)()) {
  if (tenant_ || ++keyless_steps_ <= kUnpacedSteps) return (this->*step)();
  context_.pacer.Post(weak_from_this(), [this, step] { (this->*step)(); });
}

void HttpConnection::LimitIdleTime() {
  if (state_ != State::kIdle) return;
  const HttpLimits& limits = context_.limits;
  deadline_ = idle_since_ + (context_.draining ? limits.drain_idle_timeout : limits.idle_timeout);
  if (deadline_ < timer_.expiry()) AwaitDeadline();
}

// The socket is watched in every state, which is how a client's leaving is noticed at once.
void HttpConnection::AwaitInput() {
  if (state_ == State::kClosed || handshake_job_ || std::exchange(awaits_input_, true)) return;
  socket_.async_wait(asio::socket_base::wait_read, [self = shared_from_this()](error_code error) {
    if (error) return self->Close();
    self->RunPaced(&HttpConnection::OnInput);
  });
}

void HttpConnection::OnInput() {
  awaits_input_ = false;
  ReadInput();
  AwaitInput();
}

void HttpConnection::ReadInput() {
  if (handshake_job_) return;
  std::array<char, kReadBytes> buffer;
  error_code error;
  const size_t size = socket_.read_some(asio::buffer(buffer), error);
  if (error == asio::error::would_block) return;
  if (error) return Close();
  if (state_ == State::kRefused) return;
  if (context_.tls) return Decrypt({buffer.data(), size});
  TakeInput({buffer.data(), size});
}

void HttpConnection::TakeInput(std::string_view bytes) {
  input_ += bytes;
  Parse();
  // Pipelined requests wait here, up to a bound.
  if (input_.size() > kReadBytes) Close();
}

void HttpConnection::Parse() {
  const HttpLimits& limits = context_.limits;
  if (state_ == State::kIdle) {
    // Some clients end a body with a line break.
    input_.erase(0, input_.find_first_not_of("\r\n"));
    if (input_.empty()) return;
    state_ = State::kReading;
    parser_.emplace(limits.max_header_bytes);
    route_ = nullptr;
    cors_headers_.clear();
    received_at_ = Clock::now();
    SetDeadline(limits.request_timeout);
  }
  if (state_ != State::kReading) return;
  if (route_ == nullptr) {
    if (auto refusal = parser_->Consume(input_)) return Refuse(ErrorFor(*refusal));
    if (!parser_->has_head() || !AcceptHead()) return;
  }
  if (auto refusal = parser_->Consume(input_)) return Refuse(ErrorFor(*refusal));
  input_.shrink_to_fit();
  if (!CountBody()) {
    return Refuse(ErrorFor(
        {503, fmt::format("This caller is at its share of the server's limit of {} bytes of "
                          "request bodies.",
                          limits.max_total_body_bytes)}));
  }
  if (parser_->done()) Dispatch();
}

// Returns false if the head alone has settled the answer, so that no byte of the body is kept.
bool HttpConnection::AcceptHead() {
  framing_ = parser_->framing();
  request_ = parser_->Head();
  request_.received_at = received_at_;
  cors_headers_ = context_.origin_policy.CorsHeaders(request_);
  // A probe has no certificate to show, and a browser shows none in a preflight.
  const bool lacks_certificate = LacksCertificate();
  if (lacks_certificate && !IsProbe(request_) && !IsPreflight(request_)) {
    Refuse(ErrorResponse(403, "This server needs a client certificate from a CA that it trusts.",
                         {}, "client_certificate_required"));
  } else if (!AssignTenant(lacks_certificate ? std::nullopt
                                             : context_.service.tenant_of(request_))) {
    Refuse(ErrorFor(TooManyConnections(context_.limits)));
  } else if (std::optional<HttpResponse> answer = RouteHead(); answer && parser_->done()) {
    parser_.reset();
    state_ = State::kHandling;
    Send(std::move(*answer));
  } else if (answer) {
    Refuse(std::move(*answer));
  } else if (auto refusal = parser_->AllowBody(tenant_ ? context_.limits.max_body_bytes
                                                       : context_.limits.small_body_bytes)) {
    Refuse(ErrorFor(*refusal));
  } else {
    if (parser_->awaits_continue()) Write("HTTP/1.1 100 Continue\r\n\r\n");
    return true;
  }
  return false;
}

// Either sets `route_` for a handler to answer, or returns the answer.
std::optional<HttpResponse> HttpConnection::RouteHead() {
  if (auto cause = context_.origin_policy.Refusal(request_)) return ErrorFor({403, *cause});
  if (IsPreflight(request_)) return PreflightResponse(request_);
  if (context_.starting) return ErrorResponse(503, "The server is starting.", {}, "starting");
  if (context_.stopping && IsProbe(request_)) {
    return ErrorResponse(503, "The server is stopping.", {}, "stopping");
  }
  auto route =
      context_.service.FindRoute(framing_.head_only ? "GET" : request_.method, request_.path);
  if (!route) return std::move(route.error());
  route_ = *route;
  return route_->check_head ? route_->check_head(request_) : std::nullopt;
}

// Returns whether there is room for what has come of the body.
bool HttpConnection::CountBody() {
  const int64_t added_bytes = parser_->body_bytes() - body_bytes_;
  if (!tenant_ || added_bytes == 0) return true;
  body_bytes_ += added_bytes;
  return context_.body_shares->Take(*tenant_, added_bytes) ||
         body_bytes_ <= context_.limits.small_body_bytes;
}

void HttpConnection::ReleaseBody() {
  if (body_bytes_ > 0) context_.body_shares->Release(*tenant_, std::exchange(body_bytes_, 0));
}

void HttpConnection::Dispatch() {
  HttpRequest request = request_;
  request.body = parser_->ReleaseBody();
  parser_.reset();
  state_ = State::kHandling;
  exchange_ =
      std::make_shared<Responder::Exchange>(context_, weak_from_this(), tenant_.value_or(""));
  const Responder responder(exchange_);
  if (route_->thread == Route::Thread::kWorker) return RunOnWorker(std::move(request), responder);
  if (route_->thread == Route::Thread::kIo || tenant_) return route_->handler(request, responder);
  context_.pacer.Post(weak_from_this(), [route = route_, request = std::move(request), responder] {
    route->handler(request, responder);
  });
}

void HttpConnection::RunOnWorker(HttpRequest request, const Responder& responder) {
  // A handler cannot be stopped, so a large body's is not begun if its client has gone already.
  pollfd hangup{.fd = socket_.native_handle(), .events = POLLRDHUP};
  if (body_bytes_ > context_.limits.small_body_bytes && poll(&hangup, 1, 0) > 0) return Close();
  const auto lane = WorkerPool::Lane::ForRequest(exchange_->tenant, request.body.size());
  // The body counts against the limit for as long as the job holds it.
  std::shared_ptr<const HttpRequest> held(new HttpRequest(std::move(request)),
                                          [&shares = *context_.body_shares, tenant = lane.tenant,
                                           bytes = std::exchange(body_bytes_, 0)](auto* done) {
                                            delete done;
                                            shares.Release(tenant, bytes);
                                          });
  job_.emplace(lane, exchange_->OnWorker(lane, [route = route_, held = std::move(held), responder] {
    route->handler(*held, responder);
  }));
}

// One whose body is still coming is checked again as it is handled.
void HttpConnection::RecheckCaller() {
  if (!exchange_ || !route_->check_head) return;
  std::optional<HttpResponse> refusal = route_->check_head(request_);
  if (!refusal) return;
  Abandon();
  Send(std::move(*refusal));
}

HttpResponse HttpConnection::ErrorFor(const HttpRefusal& refusal) const {
  return context_.service.format_error(refusal.status, refusal.message);
}

void HttpConnection::Refuse(HttpResponse response) {
  state_ = State::kRefused;
  parser_.reset();
  input_.clear();
  ReleaseBody();
  response.headers.insert(response.headers.end(), cors_headers_.begin(), cors_headers_.end());
  Write(FormatResponse(response, {}), /*is_last=*/true);
}

void HttpConnection::Send(HttpResponse response) {
  if (state_ != State::kHandling) return Close();  // A stream has no way to take a status.
  if (context_.stopping) framing_.keep_alive = false;
  response.headers.insert(response.headers.end(), cors_headers_.begin(), cors_headers_.end());
  Complete(FormatResponse(response, framing_));
}

void HttpConnection::BeginStream(int status, HttpHeaders headers, bool is_event_stream) {
  state_ = State::kStreaming;
  is_event_stream_ = is_event_stream;
  stream_tail_.clear();
  headers.insert(headers.end(), cors_headers_.begin(), cors_headers_.end());
  if (context_.stopping || !framing_.http11) framing_.keep_alive = false;
  if (status == 204 || status == 304) framing_.head_only = true;  // These never have a body.
  Write(FormatStreamHead(status, headers, framing_));
}

void HttpConnection::SendStreamBytes(std::string_view bytes) {
  if (std::ssize(unsent_) > context_.limits.max_unsent_event_bytes) return Close();
  stream_tail_ = Tail(stream_tail_.append(Tail(bytes)));
  Write(FormatStreamPart(bytes, framing_));
}

// A broken stream lacks its last chunk. HTTP/1.0 has no chunks, so there the connection is reset.
bool HttpConnection::MarkStreamBroken() {
  error_code error;
  return framing_.http11 || !socket_.set_option(asio::socket_base::linger(true, 0), error);
}

void HttpConnection::EndStream(bool is_whole) {
  if (is_whole) return Complete(FormatStreamEnd(framing_));
  framing_.keep_alive = false;
  if (!MarkStreamBroken()) return Close();
  Complete("", /*is_whole=*/false);
}

bool HttpConnection::IsBetweenEvents() const {
  return is_event_stream_ &&
         (stream_tail_.empty() || stream_tail_.ends_with("\n\n") || stream_tail_ == "\n\r\n");
}

void HttpConnection::Complete(std::string last_bytes, bool is_whole) {
  state_ = State::kAnswered;
  if (exchange_) std::exchange(exchange_, nullptr)->connection.reset();
  on_abandoned_ = nullptr;
  on_flushed_ = nullptr;
  job_.reset();
  ReleaseBody();
  Write(std::move(last_bytes), /*is_last=*/is_whole && !framing_.keep_alive);
}

void HttpConnection::Write(std::string bytes, bool is_last) {
  if (!tls_) return WriteWire(std::move(bytes));
  std::string wire;
  if (!tls_->Send(bytes, wire)) return Close();
  if (is_last) tls_->Finish(wire);
  WriteWire(std::move(wire));
}

void HttpConnection::WriteWire(std::string bytes) {
  if (unsent_.empty()) {
    unsent_ = std::move(bytes);
  } else {
    unsent_ += bytes;
  }
  if (writing_.empty()) WriteSome();
}

void HttpConnection::WriteSome() {
  if (written_bytes_ == writing_.size()) {
    writing_ = std::exchange(unsent_, {});
    written_bytes_ = 0;
    if (writing_.empty()) return OnFlushed();
  }
  // While a request is awaited, that deadline stands.
  if (state_ != State::kIdle && state_ != State::kHandshaking && state_ != State::kReading) {
    SetDeadline(context_.limits.write_timeout);
  }
  socket_.async_write_some(asio::buffer(writing_) + written_bytes_,
                           [self = shared_from_this()](error_code error, size_t size) {
                             if (error || self->state_ == State::kClosed) return self->Close();
                             self->written_bytes_ += size;
                             self->WriteSome();
                           });
}

void HttpConnection::OnFlushed() {
  if (on_flushed_) std::exchange(on_flushed_, nullptr)();
  if (state_ == State::kStreaming) return SetDeadline(context_.limits.heartbeat);
  writing_.shrink_to_fit();
  if (state_ == State::kRefused) {
    error_code error;
    if (socket_.shutdown(asio::socket_base::shutdown_send, error)) return Close();
    return SetDeadline(kLinger);
  }
  if (state_ != State::kAnswered) return;
  if (!framing_.keep_alive) return Close();
  state_ = State::kIdle;
  idle_since_ = Clock::now();
  LimitIdleTime();
  if (!input_.empty()) RunPaced(&HttpConnection::Parse);
}

void HttpConnection::SetDeadline(std::chrono::milliseconds from_now) {
  deadline_ = Clock::now() + from_now;
  if (deadline_ < timer_.expiry()) AwaitDeadline();
}

void HttpConnection::AwaitDeadline() {
  timer_.expires_at(deadline_);
  timer_.async_wait([self = shared_from_this()](error_code error) {
    if (error || self->state_ == State::kClosed) return;
    if (Clock::now() < self->deadline_) return self->AwaitDeadline();
    self->timer_.expires_at(Clock::time_point::max());
    self->OnDeadline();
  });
}

void HttpConnection::OnDeadline() {
  // A handler may take as long as the client will wait.
  if (state_ == State::kHandling && writing_.empty()) return;
  if (state_ == State::kStreaming && writing_.empty()) {
    if (IsBetweenEvents()) SendStreamBytes(": keep-alive\n\n");
    return;
  }
  if (state_ == State::kIdle) {
    ReadInput();  // A request may have arrived just now.
    if (state_ != State::kIdle) return;
    FinishTls();
  }
  if (state_ != State::kReading) return Close();
  const Seconds limit = context_.limits.request_timeout;
  Refuse(
      ErrorFor({408, fmt::format("The request did not arrive within {} seconds.", limit.count())}));
}

void HttpConnection::Abandon() {
  if (job_) context_.workers->Cancel(job_->first, job_->second);
  if (!exchange_) return;
  exchange_->connection.reset();
  exchange_->abandoned = true;
  if (on_abandoned_) std::exchange(on_abandoned_, nullptr)();
}

void HttpConnection::Close() {
  const State last = std::exchange(state_, State::kClosed);
  if (last == State::kClosed) return;
  if (handshake_job_) context_.handshakes->Cancel({}, *handshake_job_);
  error_code error;
  if (last == State::kStreaming) std::ignore = MarkStreamBroken();
  std::ignore = socket_.close(error);  // The descriptor is released even on failure.
  timer_.cancel();
  ReleaseBody();
  ReleaseTenant();
  Abandon();
  context_.connections.erase(shared_from_this());
  context_.StopIfDrained();
}

}  // namespace kvkeep
