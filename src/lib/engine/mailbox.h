// All that passes between the engine's thread and others: requests, questions and commands on the
// way in, and statistics on the way out. Thread-safe.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/manager/lookup.h"

namespace kvkeep {

class Mailbox {
 public:
  struct Arrival {
    RequestId id{};
    Request request;  // Checked, and its prompt has moved into the look-up.
    Lookup lookup;
  };

  // A call of Engine::Explain.
  struct Question {
    Lookup lookup;
    std::function<void(const Explanation&)> done;
  };

  struct Mail {
    std::vector<Arrival> arrivals;
    std::vector<std::function<void()>> commands;  // To run after the arrivals.
  };

  explicit Mailbox(int64_t max_arrivals) : max_arrivals_(max_arrivals) {}

  // Leaves an id free for each fork.
  Result<RequestId> Submit(Request request, Lookup lookup);
  // Fails if the tenant has too many questions waiting, as Ask then does.
  Status MayAsk(const std::string& tenant) const;
  Status Ask(Question question);
  void Post(std::function<void()> command);
  void Wake();

  // The last published figures, with requests that are still in the mailbox counted as waiting.
  EngineStats stats() const;

  // The rest is for the engine's thread.
  Mail Take(Instant now);
  // Those whose look-ups are due by then.
  std::list<Question> TakeQuestions(Instant due_by);
  void Publish(const EngineStats& stats);
  // Returns early when a question falls due. Instant::max() is no limit.
  void WaitForMail(const std::stop_token& stop, Instant now, Instant until);

 private:
  Status MayAskLocked(const std::string& tenant) const;
  void WakeLocked();

  const int64_t max_arrivals_;
  mutable std::mutex mutex_;
  std::condition_variable_any mail_arrived_;
  Mail mail_;
  std::list<Question> questions_;  // The oldest first.
  int32_t background_arrivals_ = 0;
  bool woken_ = false;  // Since the last Take.
  EngineStats stats_;
  std::optional<Instant> busy_since_;
  uint64_t next_id_ = 1;
};

}  // namespace kvkeep
