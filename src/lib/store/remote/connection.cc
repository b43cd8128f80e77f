#include "lib/store/remote/connection.h"

#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>
#include <tuple>
#include <utility>

#include "lib/store/remote/protocol.h"

namespace kvkeep::remote {
namespace {

constexpr size_t kReceiveBytes = 128 << 10;
constexpr size_t kEncryptBytes = 128 << 10;
constexpr size_t kRecordBytes = 16 << 10;

tl::unexpected<Error> SystemFailure(std::string_view action, int error) {
  return Fail(ErrorCode::kUnavailable,
              fmt::format("cannot {}: {}", action, std::generic_category().message(error)));
}

bool ShouldWait(int error) { return error == EAGAIN || error == EINTR; }

// Never quotes the reply: a server that does not know AUTH repeats part of its arguments.
std::string_view WhyLoginFailed(const Reply& reply) {
  if (reply.IsError("WRONGPASS") || reply.IsError("ERR invalid password")) {
    return "wrong password or user name";
  }
  if (reply.IsError("ERR AUTH") || reply.IsError("ERR Client sent AUTH")) {
    return "the URL has a password, but the server has none";
  }
  if (reply.IsError("ERR max number of clients")) return "the server has too many clients";
  if (reply.IsError("DENIED")) return "the server is in protected mode";
  return "the server did not accept AUTH";
}

void DropFront(std::deque<std::string_view>& queue, size_t bytes) {
  while (bytes > 0) {
    const size_t size = std::min(bytes, queue.front().size());
    queue.front().remove_prefix(size);
    if (queue.front().empty()) queue.pop_front();
    bytes -= size;
  }
}

constexpr size_t kMaxIdleConnections = 256;

}  // namespace

Connection::Connection(const Endpoint& node, Resolver::Lookup lookup, const Url& login,
                       const TlsContext* tls)
    : lookup_(std::move(lookup)), login_(login), receive_buffer_(kReceiveBytes) {
  if (tls != nullptr) {
    // Nodes announce addresses, and often share a certificate for the URL's name. Whoever has that
    // one is trusted with the password and the list of nodes already.
    std::vector<std::string> hosts = {node.host};
    if (login.endpoint.host != node.host) hosts.push_back(login.endpoint.host);
    tls_.emplace(*tls, std::move(hosts));
  }
  if (!login.user.empty() || !login.password.empty()) {
    login_bytes_ = login.user.empty() ? Encode({"AUTH", login.password})
                                      : Encode({"AUTH", login.user, login.password});
    unanswered_login_.push_back(LoginStep::kAuthenticate);
  }
  if (login.database != 0) {
    login_bytes_ += Encode({"SELECT", std::to_string(login.database)});
    unanswered_login_.push_back(LoginStep::kSelect);
  }
  if (!login_bytes_.empty()) unsent_login_.emplace_back(login_bytes_);
}

Connection::~Connection() {
  if (socket_ >= 0) close(socket_);
}

void Connection::Send(std::string_view bytes) {
  if (!bytes.empty()) unsent_.push_back(bytes);
}

pollfd Connection::interest() const {
  const bool has_commands = !(unanswered_login_.empty() ? unsent_ : unsent_login_).empty();
  const bool writing =
      state_ != State::kOpen || !wire_.empty() || (has_commands && !is_handshaking());
  return {.fd = socket_, .events = static_cast<short>(writing ? POLLIN | POLLOUT : POLLIN)};
}

Status Connection::Advance(short events, const ReplyParser::Handler& handler) {
  if (state_ == State::kResolving) {
    if (!IsReady(lookup_)) return {};
    if (!lookup_.get().addresses) return Fail(lookup_.get().addresses.error());
    return ConnectToNextAddress(EADDRNOTAVAIL);
  }
  if (state_ == State::kConnecting) return events == 0 ? Status() : FinishConnecting();
  if ((events & ~POLLOUT) != 0) {
    if (Status status = Receive(handler); !status) return status;
  }
  return Transmit(unanswered_login_.empty() ? unsent_ : unsent_login_);
}

bool Connection::IsQuiet() const {
  pollfd readable{.fd = socket_, .events = POLLIN};
  return state_ == State::kOpen && unanswered_login_.empty() && unsent_.empty() && wire_.empty() &&
         parser_.between_replies() && poll(&readable, 1, 0) == 0;
}

Status Connection::ConnectToNextAddress(int last_error) {
  state_ = State::kConnecting;
  const std::vector<Address>& addresses = *lookup_.get().addresses;
  while (next_address_ < addresses.size()) {
    const Address& address = addresses[next_address_++];
    if (socket_ >= 0) close(socket_);
    socket_ = socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const auto* target = reinterpret_cast<const sockaddr*>(&address.storage);
    if (socket_ >= 0 &&
        (connect(socket_, target, address.size_bytes) == 0 || errno == EINPROGRESS)) {
      return {};
    }
    last_error = errno;
  }
  return SystemFailure("connect", last_error);
}

Status Connection::FinishConnecting() {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket_, SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return ConnectToNextAddress(error);
  const int on = 1;
  setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  // Keeps a firewall from forgetting an idle connection.
  const int idle_seconds = 30;
  setsockopt(socket_, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  setsockopt(socket_, IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, sizeof idle_seconds);
  state_ = State::kOpen;
  return tls_ ? tls_->Receive({}, TlsSession::Sink(), wire_) : Status();
}

Status Connection::Receive(const ReplyParser::Handler& handler) {
  const ssize_t size = recv(socket_, receive_buffer_.data(), receive_buffer_.size(), 0);
  if (size < 0 && ShouldWait(errno)) return {};
  if (size < 0) return Fail(WithHint(SystemFailure("receive", errno).value()));
  if (size == 0) return Fail(WithHint({ErrorCode::kUnavailable, "closed the connection"}));
  const std::string_view bytes(receive_buffer_.data(), size);
  const auto feed = [&](std::string_view plain) {
    has_received_ = true;
    return Feed(plain, handler);
  };
  if (!tls_) return feed(bytes);
  if (Status fed = tls_->Receive(bytes, feed, wire_); !fed) return Fail(WithHint(fed.error()));
  has_received_ = true;
  SetLowWaterMark();
  return {};
}

// A server writes each record by itself, and to be woken for one costs more than to decrypt it. So
// the socket is readable only when a good part has come of what is sure to.
void Connection::SetLowWaterMark() {
  const auto to_come = static_cast<int64_t>(parser_.awaited_bytes()) -
                       static_cast<int64_t>(TlsSession::kMaxRecordBytes);
  const auto bytes = static_cast<int>(std::clamp<int64_t>(to_come, 1, kReceiveBytes));
  if (std::exchange(low_water_bytes_, bytes) == bytes) return;
  setsockopt(socket_, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
}

// A wrong scheme shows only as a failure before the first good bytes.
Error Connection::WithHint(Error error) const {
  if (has_received_ || error.message.find("certificate") != std::string::npos) return error;
  error.message += tls_ ? " (is that its TLS port?)" : " (a TLS port needs rediss://)";
  return error;
}

Status Connection::Feed(std::string_view bytes, const ReplyParser::Handler& handler) {
  if (unanswered_login_.empty()) return parser_.Feed(bytes, handler);

  Status login;
  const Status parsed = parser_.Feed(bytes, [&](const Reply& reply) {
    if (login) login = FinishLoginStep(reply);
  });
  return login ? parsed : login;
}

Status Connection::FinishLoginStep(const Reply& reply) {
  if (unanswered_login_.empty()) return Fail(ErrorCode::kIo, "sent a reply to no command");
  const LoginStep step = unanswered_login_.front();
  unanswered_login_.pop_front();
  if (reply.kind == Reply::Kind::kString && reply.text == "OK") return {};
  if (step == LoginStep::kAuthenticate) {
    return Fail(ErrorCode::kUnavailable, fmt::format("cannot log in: {}", WhyLoginFailed(reply)));
  }
  return Fail(ErrorCode::kUnavailable, fmt::format("cannot select database {}: {}", login_.database,
                                                   ErrorFromReply(reply, login_.password).message));
}

Status Connection::Transmit(std::deque<std::string_view>& queue) {
  if (!tls_) return SendSome(queue);
  if (wire_.empty() && tls_->is_established()) {
    if (Status encrypted = Encrypt(queue); !encrypted) return encrypted;
  }
  if (wire_.empty()) return {};
  std::deque<std::string_view> rest = {wire_};
  Status sent = SendSome(rest);
  wire_.erase(0, wire_.size() - (rest.empty() ? 0 : rest.front().size()));
  return sent;
}

// Small pieces are gathered, since each record has a cost of its own. Payloads are not copied.
Status Connection::Encrypt(std::deque<std::string_view>& queue) {
  std::string gathered;
  while (!queue.empty() && wire_.size() < kEncryptBytes) {
    const std::string_view piece = queue.front().substr(0, kRecordBytes - gathered.size());
    DropFront(queue, piece.size());
    const std::string_view record = piece.size() == kRecordBytes ? piece : gathered.append(piece);
    if (record.size() < kRecordBytes && !queue.empty()) continue;
    if (Status sent = tls_->Send(record, wire_); !sent) return sent;
    gathered.clear();
  }
  return {};
}

Status Connection::SendSome(std::deque<std::string_view>& queue) {
  if (queue.empty()) return {};
  std::vector<iovec> pieces(std::min<size_t>(queue.size(), IOV_MAX));
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = {const_cast<char*>(queue[i].data()), queue[i].size()};
  }
  const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  const ssize_t sent = sendmsg(socket_, &message, MSG_NOSIGNAL);
  if (sent < 0) return ShouldWait(errno) ? Status() : SystemFailure("send", errno);
  DropFront(queue, sent);
  return {};
}

Error ErrorFromReply(const Reply& reply, std::string_view password) {
  if (!reply.IsError()) return {ErrorCode::kIo, "sent an unexpected reply"};
  if (reply.IsError("NOAUTH")) {
    return {ErrorCode::kUnavailable, "the server needs a password, and the URL has none"};
  }
  if (reply.IsError("OOM")) {
    return {ErrorCode::kIo, "the server is out of memory; see its maxmemory-policy"};
  }
  const size_t end = password.empty() ? std::string_view::npos : reply.text.find(password);
  return {ErrorCode::kIo, fmt::format("the server said: {}", Printable(reply.text.substr(0, end)))};
}

bool ConnectionPool::BeginCall(Deadline deadline) {
  std::unique_lock lock(mutex_);
  if (!call_ended_.wait_until(lock, deadline, [&] { return num_calls_ < kMaxCalls; })) return false;
  ++num_calls_;
  return true;
}

void ConnectionPool::EndCall() {
  const std::scoped_lock lock(mutex_);
  --num_calls_;
  call_ended_.notify_one();
}

std::unique_ptr<Connection> ConnectionPool::TakeIdle(const Endpoint& endpoint) {
  const std::scoped_lock lock(mutex_);
  while (true) {
    const auto found = std::ranges::find(idle_, endpoint, &decltype(idle_)::value_type::first);
    if (found == idle_.end()) return nullptr;
    std::unique_ptr<Connection> connection = std::move(found->second);
    idle_.erase(found);
    // One that the server has closed or spoken on meanwhile is dropped.
    if (connection->IsQuiet()) return connection;
  }
}

std::unique_ptr<Connection> ConnectionPool::Connect(const Endpoint& endpoint) {
  // A library hears no signal, so this is how renewed files take effect. Bad ones change nothing.
  if (tls_) std::ignore = tls_->Reload();
  return std::make_unique<Connection>(endpoint, resolver_.Resolve(endpoint), url_, tls_.get());
}

void ConnectionPool::Return(const Endpoint& endpoint, std::unique_ptr<Connection> connection) {
  if (!connection->IsQuiet()) return;
  const std::scoped_lock lock(mutex_);
  idle_.emplace_front(endpoint, std::move(connection));
  if (idle_.size() > kMaxIdleConnections) idle_.pop_back();
}

void ConnectionPool::DropIdle(const Endpoint& endpoint) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(idle_, [&](const auto& entry) { return entry.first == endpoint; });
}

}  // namespace kvkeep::remote
