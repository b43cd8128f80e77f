// Runs work for callers with no key on the I/O thread: in order, one piece between any two turns of
// everyone else's, and within a CpuBudget. Used only on that thread.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include "server/http/cpu_budget.h"

namespace kvkeep {

class IoPacer {
 public:
  explicit IoPacer(boost::asio::io_context& io) : timer_(io) {}

  // The work is dropped if `owner` has gone by its turn, and otherwise keeps it alive as it runs.
  void Post(std::weak_ptr<void> owner, std::function<void()> work) {
    waiting_.emplace_back(std::move(owner), std::move(work));
    if (waiting_.size() == 1) AwaitTurn();
  }

 private:
  // For the waits and wakes around a piece of work, which its own time leaves out.
  static constexpr std::chrono::microseconds kOverhead{20};

  void AwaitTurn() {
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
    if (!waiting_.empty()) AwaitTurn();
  }

  boost::asio::steady_timer timer_;
  CpuBudget budget_;
  std::deque<std::pair<std::weak_ptr<void>, std::function<void()>>> waiting_;
};

}  // namespace kvkeep
