// Owns the idle connections, and bounds all of them: at most kMaxCalls calls run at once, and each
// uses at most one connection to a node. Thread-safe.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "lib/store/remote/connection.h"
#include "lib/store/remote/resolver.h"
#include "lib/store/remote/url.h"
#include "lib/store/secret_store.h"

namespace kvkeep::remote {

class ConnectionPool {
 public:
  static constexpr int kMaxCalls = 32;

  explicit ConnectionPool(Url url) : url_(std::move(url)) {}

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
  Resolver resolver_;

  std::mutex mutex_;
  std::condition_variable call_ended_;
  int num_calls_ = 0;
  std::deque<std::pair<Endpoint, std::unique_ptr<Connection>>> idle_;  // The newest first.
};

}  // namespace kvkeep::remote
