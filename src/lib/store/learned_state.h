// Keeps what an eviction policy has learned in a file of the state folder, over a restart. A file
// that is missing, damaged or cannot be written costs only a cold start. Not thread-safe.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "lib/base/instant.h"
#include "lib/store/task_queue.h"

namespace kvkeep {

class LearnedState {
 public:
  // Borrows the learner, a TierPolicy or a ReuseModel, and loads it. `name` tells its traffic from
  // others'. With an empty `state_directory` it does nothing.
  template <typename Learner>
  LearnedState(const std::filesystem::path& state_directory, std::string_view name,
               Learner& learner)
      : file_(FileOf(state_directory, name)), save_([&learner] { return learner.Save(); }) {
    saved_ = Read();
    learner.Load(saved_);
  }
  LearnedState(const LearnedState&) = delete;
  LearnedState& operator=(const LearnedState&) = delete;
  ~LearnedState();  // Saves.

  // Now and then it saves, on a thread of its own, so that a crash loses little.
  void Poll(Instant now);

 private:
  static std::filesystem::path FileOf(const std::filesystem::path& state_directory,
                                      std::string_view name);
  std::string Read() const;
  std::function<void()> TakeWrite();

  const std::filesystem::path file_;
  const std::function<std::string()> save_;
  std::string saved_;
  Instant due_at_ = Instant::max();
  std::unique_ptr<TaskQueue> queue_;
};

}  // namespace kvkeep
