#include "lib/store/remote/connection_pool.h"

#include <algorithm>

namespace kvkeep::remote {
namespace {

constexpr size_t kMaxIdleConnections = 256;

}  // namespace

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
    if (connection->IsQuiet()) return connection;
  }
}

std::unique_ptr<Connection> ConnectionPool::Connect(const Endpoint& endpoint) {
  return std::make_unique<Connection>(resolver_.Resolve(endpoint), url_);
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
