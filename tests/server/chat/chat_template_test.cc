#include "server/chat/chat_template.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>
#include <vector>

namespace kvkeep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;
using ::testing::HasSubstr;

constexpr ChatTemplateLimits kPatient = {.cpu_time = std::chrono::minutes(1)};
constexpr const char* kLoops =
    "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}done";

// The text, or the error's message.
std::string Outcome(ChatTemplate& chat, const Json& variables = Json::object()) {
  const auto text = chat.Render(variables);
  return text ? text->text : text.error().message;
}

// The process that this thread started, or 0.
pid_t Worker() {
  pid_t pid = 0;
  std::ifstream("/proc/thread-self/children") >> pid;
  return pid;
}

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

TEST(ChatTemplate, RendersMessagesBetweenTheSpecialTokens) {
  ChatTemplate chat(
      "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
      {.bos = "<s>", .eos = "</s>"}, kPatient);
  const std::string large(3 << 20, 'x');  // Many times the socket's buffer.
  const Json messages = {{{"content", "{{ 1 }}\n\"é😀"}}, {{"content", large}}};
  EXPECT_TRUE(Outcome(chat, {{"messages", messages}}) == "<s>{{ 1 }}\n\"é😀</s>" + large + "</s>");
}

TEST(ChatTemplate, KeepsTheOrderOfKeys) {
  ChatTemplate chat("{{ tool | tojson }}", {}, kPatient);
  EXPECT_EQ(Outcome(chat, Json::parse(R"({"tool": {"z": 1, "a": 2, "m": 3}})")),
            R"({"z": 1, "a": 2, "m": 3})");
}

TEST(ChatTemplate, ReportsTheTemplatesErrorAndKeepsItsWorker) {
  ChatTemplate chat("{{ raise_exception('roles must alternate') if bad else 'fine' }}", {},
                    kPatient);
  ASSERT_TRUE(chat.Start());
  const pid_t worker = Worker();
  const Error error = chat.Render({{"bad", true}}).error();
  EXPECT_EQ(error.code, ErrorCode::kInvalidArgument);
  EXPECT_THAT(error.message, HasSubstr("roles must alternate"));
  EXPECT_EQ(Outcome(chat), "fine");
  EXPECT_EQ(Worker(), worker);
}

TEST(ChatTemplate, NamesTheLineOfASyntaxError) {
  ChatTemplate chat("one\n{% bogus %}", {}, kPatient);
  const Status started = chat.Start();
  ASSERT_FALSE(started);
  EXPECT_EQ(started.error().code, ErrorCode::kInvalidArgument);
  EXPECT_THAT(started.error().message, HasSubstr("line 2"));
}

TEST(ChatTemplate, StopsASlowTemplateAndRecovers) {
  ChatTemplate chat(kLoops, {}, {.cpu_time = std::chrono::milliseconds(200)});
  EXPECT_THAT(Outcome(chat, {{"n", 100000}}), HasSubstr("time limit"));
  EXPECT_EQ(Worker(), 0);
  EXPECT_EQ(Outcome(chat, {{"n", 1}}), "done");
}

// It never ends by itself, and has begun once its worker has used more CPU time than it took to
// start.
class EndlessChat {
 public:
  explicit EndlessChat(ChatTemplate& chat) {
    EXPECT_TRUE(chat.Start());
    const pid_t worker = Worker();
    const int64_t at_start = CpuTicks(worker);
    thread_ = std::jthread([this, &chat](const std::stop_token& stop) {
      const auto rendered = chat.Render({{"n", 100000}}, stop);
      error_ = rendered ? "" : rendered.error().message;
    });
    while (CpuTicks(worker) < at_start + 2)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }

  // Returns its error.
  std::string Abandon() {
    thread_.request_stop();
    thread_.join();
    return error_;
  }

 private:
  static int64_t CpuTicks(pid_t pid) {
    std::ifstream status(fmt::format("/proc/{}/stat", pid));
    std::string field;
    for (int number = 1; number <= 14; ++number) status >> field;
    return std::stoll(field);
  }

  std::string error_;
  std::jthread thread_;
};

TEST(ChatTemplate, AChatDoesNotWaitForAnotherToEnd) {
  ChatTemplate chat(kLoops, {}, kPatient);
  EndlessChat endless(chat);
  EXPECT_EQ(Outcome(chat, {{"n", 1}}), "done");
  EXPECT_THAT(endless.Abandon(), HasSubstr("abandoned"));  // And had not run out of time.
}

TEST(ChatTemplate, AnAbandonedChatStopsAndLeavesItsWorkerToTheNext) {
  ChatTemplate chat(kLoops, {}, kPatient);
  EndlessChat endless(chat);
  const pid_t worker = Worker();
  EXPECT_THAT(endless.Abandon(), HasSubstr("abandoned"));
  EXPECT_EQ(Outcome(chat, {{"n", 1}}), "done");
  EXPECT_EQ(Worker(), worker);
}

TEST(ChatTemplate, WorkerYieldsTheCpu) {
  ChatTemplate chat("text", {}, kPatient);
  ASSERT_TRUE(chat.Start());
  EXPECT_EQ(getpriority(PRIO_PROCESS, Worker()), std::max(getpriority(PRIO_PROCESS, 0), 10));
  EXPECT_EQ(getsid(Worker()), getsid(0));
}

TEST(ChatTemplate, AtTheLimitOfWorkersAChatWaitsForOne) {
  ChatTemplate chat(kLoops, {}, {.cpu_time = kPatient.cpu_time, .max_workers = 1});
  EndlessChat endless(chat);
  const std::jthread second([&] {
    EXPECT_EQ(Outcome(chat, {{"n", 1}}), "done");
    EXPECT_EQ(Worker(), 0);
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(100));  // For it to be tempted.
  endless.Abandon();
}

TEST(ChatTemplate, LimitsMemoryAndOutput) {
  ChatTemplate chat(
      "{{ 'x' * n }}", {},
      {.cpu_time = kPatient.cpu_time, .memory_bytes = 512 << 20, .max_output_bytes = 3});
  EXPECT_THAT(Outcome(chat, {{"n", 600 << 20}}), HasSubstr("more memory"));
  EXPECT_THAT(Outcome(chat, {{"n", 4}}), HasSubstr("longer than the limit"));
  EXPECT_EQ(Outcome(chat, {{"n", 3}}), "xxx");
}

TEST(ChatTemplate, ReplacesAWorkerThatDiedWithoutFailingARequest) {
  ChatTemplate chat("text", {}, kPatient);
  ASSERT_TRUE(chat.Start());
  const pid_t worker = Worker();
  ASSERT_GT(worker, 0);
  kill(worker, SIGKILL);
  siginfo_t death;
  ASSERT_EQ(waitid(P_PID, worker, &death, WEXITED | WNOWAIT), 0);
  EXPECT_EQ(Outcome(chat), "text");
  EXPECT_NE(Worker(), worker);
}

TEST(ChatTemplate, WorkerOutlivesShutdownSignalsButNotItsOwner) {
  {
    ChatTemplate chat("text", {}, kPatient);
    ASSERT_TRUE(chat.Start());
    const pid_t worker = Worker();
    ASSERT_GT(worker, 0);
    EXPECT_NE(getpgid(worker), getpgrp());
    kill(worker, SIGINT);
    kill(worker, SIGTERM);
    EXPECT_EQ(Outcome(chat), "text");
    EXPECT_EQ(Worker(), worker);
  }
  EXPECT_EQ(Worker(), 0);
}

TEST(ChatTemplate, WorkerHoldsNoneOfOurSockets) {
  int ends[2];
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);  // Inheritable, as Asio's are.
  ChatTemplate chat("", {}, kPatient);
  ASSERT_TRUE(chat.Start());
  char byte = 0;
  EXPECT_EQ(recv(ends[0], &byte, 1, MSG_DONTWAIT), -1);
  close(ends[1]);
  EXPECT_EQ(recv(ends[0], &byte, 1, MSG_DONTWAIT), 0);
  close(ends[0]);
}

TEST(ChatTemplate, GivesEachThreadItsOwnAnswers) {
  ChatTemplate chat("{{ n }}", {}, kPatient);
  std::vector<std::jthread> threads;
  for (int first = 0; first < 200; first += 50) {
    threads.emplace_back([&chat, first] {
      for (int n = first; n < first + 50; ++n) {
        EXPECT_EQ(Outcome(chat, {{"n", n}}), std::to_string(n));
      }
    });
  }
}

TEST(ChatTemplate, IgnoresModulesInTheWorkingFolderAndOnPythonPath) {
  const fs::path folder = fs::path(testing::TempDir()) / fmt::format("kvkeep-{}", getpid());
  fs::create_directories(folder);
  std::ofstream(folder / "jinja2.py") << "raise ImportError('the wrong jinja2')";
  const ScopedVariable path("PYTHONPATH", folder);
  const fs::path previous = fs::current_path();
  fs::current_path(folder);
  ChatTemplate chat("text", {}, kPatient);
  EXPECT_EQ(Outcome(chat), "text");
  fs::current_path(previous);
  fs::remove_all(folder);
}

TEST(ChatTemplate, SaysWhichPartOfPythonIsMissing) {
  ChatTemplate chat("text", {}, kPatient);
  for (const char* name : {"KVKEEP_PYTHON", "KVKEEP_PYTHON_DIR"}) {
    const ScopedVariable variable(name, "/nowhere");
    const auto text = chat.Render(Json::object());
    ASSERT_FALSE(text);
    EXPECT_EQ(text.error().code, ErrorCode::kUnavailable);
    EXPECT_THAT(text.error().message, HasSubstr(fmt::format("(set {})", name)));
  }
  EXPECT_EQ(Outcome(chat), "text");
}

}  // namespace
}  // namespace kvkeep
