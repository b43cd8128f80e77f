// A job from python/kvkeep, run as a child process that speaks one JSON object a line.
//
// The interpreter and the python/ folder are those of the build, unless $KVKEEP_PYTHON and
// $KVKEEP_PYTHON_DIR name others. The working folder and PYTHON* variables have no effect on it.
// The child has its own process group, so signals from the terminal miss it, and of our descriptors
// it keeps only standard error. Owns the child: the destructor kills it. Not thread-safe.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "lib/json/json.h"

namespace kvkeep {

class PythonProcess {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  // Runs `kvkeep.<module>.main()`.
  static Result<std::unique_ptr<PythonProcess>> Start(const std::string& module);

  PythonProcess(const PythonProcess&) = delete;
  PythonProcess& operator=(const PythonProcess&) = delete;
  ~PythonProcess();

  // Sends a message and returns the reply. The child's exit, the deadline, and a reply of the form
  // {"error": ...} are failures, after which the process is of no more use.
  // Once `stop` is requested the child gets SIGUSR1, again and again until it replies.
  Result<Json> Call(const Json& message, Deadline deadline = Deadline::max(),
                    const std::stop_token& stop = {});

  bool HasExited() const;

 private:
  PythonProcess(pid_t pid, int socket) : pid_(pid), socket_(socket) {}

  Status Send(std::string_view bytes, Deadline deadline);
  Result<std::string> ReceiveLine(Deadline deadline, const std::stop_token& stop);
  Status Await(short event, Deadline deadline, const std::stop_token& stop = {});

  pid_t pid_;
  int socket_;
};

}  // namespace kvkeep
