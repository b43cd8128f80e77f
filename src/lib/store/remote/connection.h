// Connections to servers, and the pool that keeps them between calls.
#pragma once

#include <poll.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"
#include "lib/store/remote/protocol.h"
#include "lib/store/remote/resolver.h"
#include "lib/store/remote/url.h"
#include "lib/tls/tls_session.h"

namespace kvkeep::remote {

// One connection to one server. It never blocks: its user polls `interest()` and calls Advance. It
// connects and logs in by itself before it sends anything else. Owns its socket; used by one thread
// at a time.
class Connection {
 public:
  // `login` and `tls`, which is null for none, must outlive the connection.
  Connection(const Endpoint& node, Resolver::Lookup lookup, const Url& login,
             const TlsContext* tls);
  ~Connection();

  // `bytes` must stay valid until they are sent or the connection is destroyed.
  void Send(std::string_view bytes);

  // The descriptor is negative while the host name is being resolved.
  pollfd interest() const;

  // Does a bounded amount of work. `events` are from poll, or 0. A failure is final.
  Status Advance(short events, const ReplyParser::Handler& handler);

  // True if nothing is half sent or half received, and the server has neither spoken nor hung up.
  bool IsQuiet() const;

  bool is_handshaking() const { return state_ == State::kOpen && tls_ && !tls_->is_established(); }

 private:
  enum class State { kResolving, kConnecting, kOpen };
  enum class LoginStep { kAuthenticate, kSelect };

  Status ConnectToNextAddress(int last_error);
  Status FinishConnecting();
  Status Receive(const ReplyParser::Handler& handler);
  void SetLowWaterMark();
  Status FinishLoginStep(const Reply& reply);
  Status Feed(std::string_view bytes, const ReplyParser::Handler& handler);
  Status Transmit(std::deque<std::string_view>& queue);
  Status Encrypt(std::deque<std::string_view>& queue);
  Status SendSome(std::deque<std::string_view>& queue);
  Error WithHint(Error error) const;

  const Resolver::Lookup lookup_;
  const Url& login_;
  State state_ = State::kResolving;
  size_t next_address_ = 0;
  int socket_ = -1;

  // Commands wait for the login's replies. Behind a failed AUTH or SELECT they would run as the
  // default user, or in database 0.
  std::string login_bytes_;
  std::deque<std::string_view> unsent_login_;
  std::deque<LoginStep> unanswered_login_;

  std::deque<std::string_view> unsent_;
  std::vector<char> receive_buffer_;
  ReplyParser parser_;
  bool has_received_ = false;

  std::optional<TlsSession> tls_;
  std::string wire_;  // Encrypted, and not yet sent.
  int low_water_bytes_ = 1;
};

// The error for a server's error reply, or for a reply of an unexpected kind.
Error ErrorFromReply(const Reply& reply, std::string_view password = {});

// Owns the idle connections, and bounds all of them: at most kMaxCalls calls run at once, and each
// uses at most one connection to a node. Thread-safe.
class ConnectionPool {
 public:
  static constexpr int kMaxCalls = 32;

  // `tls` is null for none.
  ConnectionPool(Url url, std::shared_ptr<TlsContext> tls)
      : url_(std::move(url)), tls_(std::move(tls)) {}

  // False if the deadline came first. Otherwise EndCall must follow.
  bool BeginCall(Deadline deadline);
  void EndCall();

  // Null if there is none.
  std::unique_ptr<Connection> TakeIdle(const Endpoint& endpoint);
  std::unique_ptr<Connection> Connect(const Endpoint& endpoint);

  // Every command that was sent on `connection` must have been answered.
  void Return(const Endpoint& endpoint, std::unique_ptr<Connection> connection);
  void DropIdle(const Endpoint& endpoint);

  const Url& url() const { return url_; }

 private:
  const Url url_;
  const std::shared_ptr<TlsContext> tls_;
  Resolver resolver_;

  std::mutex mutex_;
  std::condition_variable call_ended_;
  int num_calls_ = 0;
  std::deque<std::pair<Endpoint, std::unique_ptr<Connection>>> idle_;  // The newest first.
};

}  // namespace kvkeep::remote
