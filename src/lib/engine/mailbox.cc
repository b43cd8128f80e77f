#include "lib/engine/mailbox.h"

#include <algorithm>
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

Status Mailbox::MayAsk(const std::string& tenant) const {
  const std::scoped_lock lock(mutex_);
  return MayAskLocked(tenant);
}

Status Mailbox::Ask(Question question) {
  const std::scoped_lock lock(mutex_);
  return MayAskLocked(question.lookup.query.tenant).map([&] {
    questions_.push_back(std::move(question));
    WakeLocked();
  });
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
  // So that they count as waiting until the next Publish has them.
  stats_.requests_waiting += static_cast<int32_t>(mail_.arrivals.size());
  stats_.background_waiting += std::exchange(background_arrivals_, 0);
  woken_ = false;
  return std::exchange(mail_, {});
}

std::list<Mailbox::Question> Mailbox::TakeQuestions(Instant due_by) {
  const std::scoped_lock lock(mutex_);
  std::list<Question> due;
  for (auto next = questions_.begin(); next != questions_.end();) {
    const auto question = next++;
    if (question->lookup.due_at() <= due_by) due.splice(due.end(), questions_, question);
  }
  return due;
}

void Mailbox::Publish(const EngineStats& stats) {
  const std::scoped_lock lock(mutex_);
  stats_ = stats;
}

void Mailbox::WaitForMail(const std::stop_token& stop, Instant now, Instant until) {
  std::unique_lock lock(mutex_);
  busy_since_.reset();
  if (!questions_.empty()) until = std::min(until, questions_.front().lookup.due_at());
  // Within bounds, since a wait adds to its deadline, and either extreme would overflow.
  mail_arrived_.wait_until(lock, stop, std::clamp(until, now, now + kMaxDuration),
                           [this] { return woken_; });
}

Status Mailbox::MayAskLocked(const std::string& tenant) const {
  constexpr int64_t kMaxQuestions = 256;  // Of one tenant, so that it cannot crowd out the others.
  const auto is_own = [&](const Question& each) { return each.lookup.query.tenant == tenant; };
  if (std::ranges::count_if(questions_, is_own) < kMaxQuestions) return {};
  return Fail(ErrorCode::kOverloaded, "Too many explanations are under way.");
}

void Mailbox::WakeLocked() {
  woken_ = true;
  mail_arrived_.notify_one();
}

}  // namespace kvkeep
