// Hears SIGTERM, SIGINT and SIGHUP on a thread of its own, where a handler may do anything. Threads
// that its maker starts afterwards are never interrupted by them. One at a time in a process.
#pragma once

#include <functional>
#include <thread>

namespace kvkeep {

class SignalThread {
 public:
  // What the handler gets after ten seconds with no signal.
  static constexpr int kTick = -1;

  // SIGHUP from a terminal that has closed is given as SIGINT, unless `nohup` started the process.
  // One that has outlived its terminal, in the background, can still be told to reload.
  explicit SignalThread(std::function<void(int signal)> handler);
  ~SignalThread();

 private:
  std::thread thread_;
};

// Ends the process as `signal` would have with no handler.
[[noreturn]] void DieOf(int signal);

}  // namespace kvkeep
