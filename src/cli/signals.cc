#include "cli/signals.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "lib/base/check.h"
#include "lib/base/descriptor.h"

namespace kvkeep {
namespace {

constexpr int kNoMoreSignals = 0;
// In place of a SIGHUP that comes from the kernel or the login shell, as a closing terminal's does.
constexpr int kHangupOfSession = 255;

// Never closed, since a signal may come at any time. A library's thread that is older than the mask
// may be the one to get it, so sigwait would not do.
std::array<int, 2> signal_pipe;

void ForwardSignal(int signal) {
  const int saved = errno;
  const auto byte = static_cast<char>(signal);
  std::ignore = write(signal_pipe[1], &byte, 1);
  errno = saved;
}

void ForwardHangup(int signal, siginfo_t* sender, void* /*context*/) {
  const bool of_session =
      sender->si_code == SI_KERNEL || (sender->si_pid != 0 && sender->si_pid == getsid(0));
  ForwardSignal(of_session ? kHangupOfSession : signal);
}

// Returns whether it was ignored until now, as under `nohup`.
bool HearHangups() {
  struct sigaction action = {};
  struct sigaction before = {};
  action.sa_sigaction = ForwardHangup;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGHUP, &action, &before);
  return before.sa_handler == SIG_IGN;
}

int NextSignal() {
  constexpr int kTickMilliseconds = 10'000;
  pollfd readable{.fd = signal_pipe[0], .events = POLLIN};
  // If a signal interrupts the wait, its byte is there to be read.
  if (poll(&readable, 1, kTickMilliseconds) == 0) return SignalThread::kTick;
  unsigned char signal = kNoMoreSignals;
  std::ignore = read(signal_pipe[0], &signal, 1);
  return signal;
}

bool HasTerminal() { return bool(Descriptor(open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC))); }

}  // namespace

SignalThread::SignalThread(std::function<void(int)> handler) {
  KVKEEP_CHECK(pipe2(signal_pipe.data(), O_CLOEXEC) == 0);
  const bool ends_with_terminal = !HearHangups() && HasTerminal();
  std::signal(SIGTERM, ForwardSignal);
  std::signal(SIGINT, ForwardSignal);
  thread_ =
      std::thread([handler = std::move(handler), awaits_hangup = ends_with_terminal]() mutable {
        for (int signal = NextSignal(); signal != kNoMoreSignals; signal = NextSignal()) {
          // The shell and the kernel each send one, and the second must not cut the drain short.
          if (signal == kHangupOfSession) {
            const bool hung_up = awaits_hangup && !HasTerminal();
            awaits_hangup = awaits_hangup && !hung_up;
            signal = hung_up ? SIGINT : SIGHUP;
          }
          handler(signal);
        }
      });
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&blocked, signal);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
}

SignalThread::~SignalThread() {
  ForwardSignal(kNoMoreSignals);
  thread_.join();
}

void DieOf(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  std::_Exit(128 + signal);  // A container's first process is still here.
}

}  // namespace kvkeep
