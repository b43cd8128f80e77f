// One connection to one server. It never blocks: its user polls `interest()` and calls Advance. It
// connects and logs in by itself before it sends anything else. Owns its socket; used by one thread
// at a time.
#pragma once

#include <poll.h>

#include <cstddef>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/remote/reply.h"
#include "lib/store/remote/resolver.h"
#include "lib/store/remote/url.h"

namespace kvkeep::remote {

class Connection {
 public:
  // `login` must outlive the connection; its endpoint is not used.
  Connection(Resolver::Lookup lookup, const Url& login);
  ~Connection();

  // `bytes` must stay valid until they are sent or the connection is destroyed.
  void Send(std::string_view bytes);

  // The descriptor is negative while the host name is being resolved.
  pollfd interest() const;

  // Does a bounded amount of work. `events` are from poll, or 0. A failure is final.
  Status Advance(short events, const ReplyParser::Handler& handler);

  // True if nothing is half sent or half received, and the server has neither spoken nor hung up.
  bool IsQuiet() const;

 private:
  enum class State { kResolving, kConnecting, kOpen };
  enum class LoginStep { kAuthenticate, kSelect };

  Status ConnectToNextAddress(int last_error);
  Status FinishConnecting();
  Status Receive(const ReplyParser::Handler& handler);
  Status FinishLoginStep(const Reply& reply);
  Status Transmit(std::deque<std::string_view>& queue);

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
};

// The error for a server's error reply, or for a reply of an unexpected kind.
Error ErrorFromReply(const Reply& reply, std::string_view password = {});

}  // namespace kvkeep::remote
