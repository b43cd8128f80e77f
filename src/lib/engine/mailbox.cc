#include "lib/engine/mailbox.h"

#include <utility>

namespace kvkeep {

Result<RequestId> Mailbox::Submit(Request request, Lookup lookup) {
  const std::scoped_lock lock(mutex_);
  const bool background = request.priority > 0;
  // Each class has a bound of its own, so that background work cannot shut the other out.
  if ((background ? background_arrivals_ : std::ssize(mail_.arrivals) - background_arrivals_) >=
      max_arrivals_) {
    return Fail(ErrorCode::kOverloaded, "The queue is full.");
  }
  if (background) ++background_arrivals_;
  const RequestId id{next_id_};
  next_id_ += 1 + request.forks.size();
  mail_.arrivals.push_back({id, std::move(request), std::move(lookup)});
  WakeLocked();
  return id;
}

void Mailbox::Post(std::function<void()> command) {
  const std::scoped_lock lock(mutex_);
  mail_.commands.push_back(std::move(command));
  WakeLocked();
}

void Mailbox::Wake() {
  const std::scoped_lock lock(mutex_);
  WakeLocked();
}

EngineStats Mailbox::stats() const {
  const std::scoped_lock lock(mutex_);
  EngineStats stats = stats_;
  stats.requests_waiting += static_cast<int32_t>(mail_.arrivals.size());
  stats.background_waiting += background_arrivals_;
  stats.busy_since = busy_since_;
  return stats;
}

Mailbox::Mail Mailbox::Take(Instant now) {
  const std::scoped_lock lock(mutex_);
  busy_since_ = now;
  stats_.requests_waiting += static_cast<int32_t>(mail_.arrivals.size());
  stats_.background_waiting += std::exchange(background_arrivals_, 0);
  woken_ = false;
  return std::exchange(mail_, {});
}

void Mailbox::Publish(const EngineStats& stats) {
  const std::scoped_lock lock(mutex_);
  stats_ = stats;
}

void Mailbox::WaitForMail(const std::stop_token& stop, std::optional<Instant> until) {
  std::unique_lock lock(mutex_);
  busy_since_.reset();
  if (until) {
    mail_arrived_.wait_until(lock, stop, *until, [this] { return woken_; });
  } else {
    mail_arrived_.wait(lock, stop, [this] { return woken_; });
  }
}

void Mailbox::WakeLocked() {
  woken_ = true;
  mail_arrived_.notify_one();
}

}  // namespace kvkeep
