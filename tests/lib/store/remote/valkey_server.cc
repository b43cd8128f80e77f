#include "lib/store/remote/valkey_server.h"

#include <fmt/format.h>
#include <hiredis/hiredis.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <memory>
#include <utility>

#include "lib/base/check.h"
#include "lib/store/remote/blocks.h"
#include "lib/store/remote/mock_server.h"

namespace kvkeep::remote {
namespace {

std::string Flatten(const redisReply& reply) {
  if (reply.type == REDIS_REPLY_INTEGER) return std::to_string(reply.integer);
  std::string text = reply.str == nullptr ? "" : std::string(reply.str, reply.len);
  for (size_t i = 0; i < reply.elements; ++i) text += Flatten(*reply.element[i]) + "\n";
  return text;
}

}  // namespace

ValkeyServer::ValkeyServer(std::vector<std::string> flags) : flags_(std::move(flags)) {
  // Another process may take a port between our finding it and the server's binding it.
  for (int attempt = 0; pid_ == 0; ++attempt) {
    KVKEEP_CHECK(attempt < 5);
    port_ = Listener().port();
    bus_port_ = Listener().port();
    Start();
  }
}

ValkeyServer::~ValkeyServer() { Kill(); }

bool ValkeyServer::Start() {
  std::vector<std::string> words = {KVKEEP_VALKEY_SERVER,
                                    "--bind",
                                    "127.0.0.1",
                                    "--port",
                                    std::to_string(port_),
                                    "--cluster-port",
                                    std::to_string(bus_port_),
                                    "--dir",
                                    folder_.path(),
                                    "--unixsocket",
                                    folder_.path() / "socket",
                                    "--logfile",
                                    "log",
                                    "--save",
                                    ""};
  words.insert(words.end(), flags_.begin(), flags_.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  pid_ = fork();
  KVKEEP_CHECK(pid_ >= 0);
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execv(argv[0], argv.data());
    _exit(127);
  }
  KVKEEP_CHECK(Eventually([&] {
    if (waitpid(pid_, nullptr, WNOHANG) == pid_) pid_ = 0;
    const std::string answer = pid_ == 0 ? "" : Call({"PING"});
    return pid_ == 0 || (!answer.empty() && !answer.starts_with("LOADING"));
  }));
  return pid_ != 0;
}

void ValkeyServer::Kill() {
  if (pid_ == 0) return;
  Signal(SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

void ValkeyServer::Restart() {
  Kill();
  KVKEEP_CHECK(Start());
}

void ValkeyServer::Signal(int signal) const {
  KVKEEP_CHECK(pid_ > 0);
  kill(pid_, signal);
}

std::string ValkeyServer::Call(const std::vector<std::string>& words) const {
  const std::unique_ptr<redisContext, decltype(&redisFree)> context(
      redisConnectUnix((folder_.path() / "socket").c_str()), redisFree);
  if (context->err != 0) return "";
  std::vector<const char*> argv;
  std::vector<size_t> sizes;
  for (const std::string& word : words) {
    argv.push_back(word.data());
    sizes.push_back(word.size());
  }
  const std::unique_ptr<void, decltype(&freeReplyObject)> reply(
      redisCommandArgv(context.get(), static_cast<int>(argv.size()), argv.data(), sizes.data()),
      freeReplyObject);
  return reply ? Flatten(*static_cast<redisReply*>(reply.get())) : "";
}

int64_t ValkeyServer::Stat(const std::string& label) const {
  const std::string info = Call({"INFO", "everything"});
  const size_t at = info.find("\n" + label);
  return at == std::string::npos ? 0 : std::stoll(info.substr(at + 1 + label.size()));
}

std::string ValkeyServer::url(const std::string& login) const {
  return fmt::format("redis://{}127.0.0.1:{}", login, port_);
}

}  // namespace kvkeep::remote
