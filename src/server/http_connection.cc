#include "server/http_connection.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/post.hpp>
#include <exception>
#include <tuple>
#include <utility>

namespace kvkeep {

namespace asio = boost::asio;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

// Closing a socket with unread input resets it, and the client could lose the refusal.
constexpr std::chrono::seconds kLinger{5};

namespace {

bool TakesPath(const Route& route, std::string_view path) {
  const std::string_view own = route.path;
  return own.ends_with('*') ? path.starts_with(own.substr(0, own.size() - 1)) : path == own;
}

// Enough of `bytes` to show whether they end in an empty line.
std::string Tail(std::string_view bytes) {
  return std::string(bytes.substr(bytes.size() - std::min<size_t>(bytes.size(), 3)));
}

}  // namespace

class Responder::Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(HttpContext& context, std::weak_ptr<HttpConnection> connection)
      : context(context), connection(std::move(connection)) {}

  // Calls `action(connection)` on the I/O thread, unless the exchange is over by then.
  template <typename Action>
  void WhileOpen(Action action) {
    asio::dispatch(context.io, [self = shared_from_this(), action = std::move(action)] {
      if (auto open = self->connection.lock()) action(*open);
    });
  }

  // Runs `job`, which is to answer, on a worker. Only a lack of memory should make it throw.
  void OnWorker(std::function<void()> job) {
    asio::post(context.workers, [self = shared_from_this(), job = std::move(job)] {
      try {
        if (!self->abandoned) job();
      } catch (const std::exception&) {
        Responder(self).Send(self->context.service.format_error(500, "The request failed."));
      }
    });
  }

  HttpContext& context;
  std::weak_ptr<HttpConnection> connection;  // For the I/O thread. Reset when the exchange is over.
  std::atomic<bool> abandoned = false;
};

void Responder::Send(HttpResponse response) const {
  exchange_->WhileOpen([response = std::move(response)](HttpConnection& c) { c.Send(response); });
}

void Responder::SendFromWorker(std::function<HttpResponse()> format) const {
  exchange_->OnWorker([self = *this, format = std::move(format)] { self.Send(format()); });
}

void Responder::BeginEvents(HttpHeaders headers) const {
  headers.emplace_back("Content-Type", "text/event-stream; charset=utf-8");
  headers.emplace_back("Cache-Control", "no-cache");
  BeginRelay(200, std::move(headers), /*is_event_stream=*/true);
}

void Responder::EndEvents() const { EndRelay(/*is_whole=*/true); }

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
  SetDeadline(context_.limits.idle_timeout);
  if (std::ssize(context_.connections) > context_.limits.max_connections) {
    Refuse({503, fmt::format("The server is at its limit of {} connections.",
                             context_.limits.max_connections)});
  }
  AwaitInput();
}

void HttpConnection::CloseIfIdle() {
  if (state_ == State::kIdle) ReadInput();  // A request may have arrived just now.
  if (state_ == State::kIdle) Close();
}

// The socket is watched in every state, which is how a client's leaving is noticed at once.
void HttpConnection::AwaitInput() {
  socket_.async_wait(asio::socket_base::wait_read, [self = shared_from_this()](error_code error) {
    if (error) return self->Close();
    self->ReadInput();
    if (self->state_ != State::kClosed) self->AwaitInput();
  });
}

void HttpConnection::ReadInput() {
  std::array<char, 64 << 10> buffer;
  error_code error;
  const size_t size = socket_.read_some(asio::buffer(buffer), error);
  if (error == asio::error::would_block) return;
  if (error) return Close();
  if (state_ == State::kRefused) return;
  input_.append(buffer.data(), size);
  if (state_ == State::kIdle || state_ == State::kReading) return Parse();
  // Requests sent ahead of their turn wait here.
  if (input_.size() > buffer.size()) Close();
}

void HttpConnection::Parse() {
  const HttpLimits& limits = context_.limits;
  if (state_ == State::kIdle) {
    input_.erase(0,
                 input_.find_first_not_of("\r\n"));  // Some clients end a body with a line break.
    if (input_.empty()) return;
    state_ = State::kReading;
    parser_.emplace(limits.max_header_bytes, limits.max_body_bytes);
    sent_continue_ = false;
    received_at_ = Clock::now();
    SetDeadline(limits.request_timeout);
  }
  if (auto refusal = parser_->Consume(input_)) return Refuse(*refusal);
  input_.shrink_to_fit();

  const int64_t added_bytes = parser_->body_bytes() - body_bytes_;
  body_bytes_ += added_bytes;
  context_.total_body_bytes += added_bytes;
  if (added_bytes > 0 && context_.total_body_bytes > limits.max_total_body_bytes) {
    return Refuse({503, fmt::format("The server is at its limit of {} bytes of request bodies.",
                                    limits.max_total_body_bytes)});
  }
  if (parser_->awaits_continue() && !std::exchange(sent_continue_, true)) {
    Write("HTTP/1.1 100 Continue\r\n\r\n");
  }
  if (!parser_->done()) return;
  framing_ = parser_->framing();
  HttpRequest request = parser_->Release();
  request.received_at = received_at_;
  parser_.reset();
  Dispatch(std::move(request));
}

void HttpConnection::Dispatch(HttpRequest request) {
  state_ = State::kHandling;
  exchange_ = std::make_shared<Responder::Exchange>(context_, weak_from_this());
  const std::string method = framing_.head_only ? "GET" : request.method;
  std::string allowed;
  for (const Route& route : context_.service.routes) {
    if (!TakesPath(route, request.path)) continue;
    if (route.method == method) return RunHandler(route, std::move(request));
    allowed += (allowed.empty() ? "" : ", ") + route.method;
  }
  if (allowed.empty()) {
    return Send(context_.service.format_error(404, "There is nothing at " + request.path + "."));
  }
  HttpResponse response =
      context_.service.format_error(405, fmt::format("Use {} for {}.", allowed, request.path));
  response.headers.emplace_back("Allow", allowed);
  Send(response);
}

void HttpConnection::RunHandler(const Route& route, HttpRequest request) {
  const Responder responder(exchange_);
  if (route.thread == Route::Thread::kIo) return route.handler(request, responder);
  // The body counts against the limit for as long as the job holds it, run or not.
  const std::shared_ptr<const HttpRequest> held(
      new HttpRequest(std::move(request)),
      [&total = context_.total_body_bytes, bytes = std::exchange(body_bytes_, 0)](auto* done) {
        delete done;
        total -= bytes;
      });
  exchange_->OnWorker([&route, held, responder] { route.handler(*held, responder); });
}

void HttpConnection::Refuse(const HttpRefusal& refusal) {
  state_ = State::kRefused;
  parser_.reset();
  context_.total_body_bytes -= std::exchange(body_bytes_, 0);
  Write(FormatResponse(context_.service.format_error(refusal.status, refusal.message), {}));
}

void HttpConnection::Send(const HttpResponse& response) {
  if (state_ != State::kHandling) return Close();  // A stream has no way to take a status.
  if (context_.draining) framing_.keep_alive = false;
  Complete(FormatResponse(response, framing_));
}

void HttpConnection::BeginStream(int status, const HttpHeaders& headers, bool is_event_stream) {
  state_ = State::kStreaming;
  is_event_stream_ = is_event_stream;
  stream_tail_.clear();
  if (context_.draining || !framing_.http11) framing_.keep_alive = false;
  if (status == 204 || status == 304) framing_.head_only = true;  // These never have a body.
  Write(FormatStreamHead(status, headers, framing_));
}

void HttpConnection::SendStreamBytes(std::string_view bytes) {
  if (std::ssize(unsent_) > context_.limits.max_unsent_event_bytes) return Close();
  stream_tail_ = Tail(stream_tail_.append(Tail(bytes)));
  Write(FormatStreamPart(bytes, framing_));
}

// A broken stream lacks its last chunk. HTTP/1.0 has no chunks, so there the connection is reset.
void HttpConnection::EndStream(bool is_whole) {
  if (is_whole) return Complete(FormatStreamEnd(framing_));
  framing_.keep_alive = false;
  error_code error;
  if (!framing_.http11 && socket_.set_option(asio::socket_base::linger(true, 0), error)) {
    return Close();
  }
  Complete("");
}

bool HttpConnection::IsBetweenEvents() const {
  return is_event_stream_ &&
         (stream_tail_.empty() || stream_tail_.ends_with("\n\n") || stream_tail_ == "\n\r\n");
}

void HttpConnection::Complete(std::string_view last_bytes) {
  state_ = State::kAnswered;
  std::exchange(exchange_, nullptr)->connection.reset();
  on_abandoned_ = nullptr;
  on_flushed_ = nullptr;
  context_.total_body_bytes -= std::exchange(body_bytes_, 0);
  Write(last_bytes);
}

void HttpConnection::Write(std::string_view bytes) {
  unsent_ += bytes;
  if (writing_.empty()) WriteSome();
}

void HttpConnection::WriteSome() {
  if (written_bytes_ == writing_.size()) {
    writing_ = std::exchange(unsent_, {});
    written_bytes_ = 0;
    if (writing_.empty()) return OnFlushed();
  }
  if (state_ != State::kReading) SetDeadline(context_.limits.write_timeout);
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
  if (!framing_.keep_alive || context_.draining) return Close();
  state_ = State::kIdle;
  SetDeadline(context_.limits.idle_timeout);
  Parse();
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
  if (state_ != State::kReading) return Close();
  Refuse(
      {408, fmt::format("The request did not arrive within {} seconds.",
                        std::chrono::duration<double>(context_.limits.request_timeout).count())});
}

void HttpConnection::Close() {
  if (std::exchange(state_, State::kClosed) == State::kClosed) return;
  error_code error;
  std::ignore = socket_.close(error);  // The descriptor is released even on failure.
  timer_.cancel();
  context_.total_body_bytes -= std::exchange(body_bytes_, 0);
  if (exchange_) {
    exchange_->connection.reset();
    exchange_->abandoned = true;
    if (on_abandoned_) std::exchange(on_abandoned_, nullptr)();
  }
  context_.connections.erase(shared_from_this());
  context_.StopIfDrained();
}

}  // namespace kvkeep
