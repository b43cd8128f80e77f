#include "lib/host/socket_server.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <utility>

namespace kvkeep {
namespace {

// A Store has about a dozen.
constexpr size_t kMaxConnections = 2048;
constexpr int kReapIntervalMilliseconds = 250;

// Whatever the umask, the socket's group must get in, and nobody may put another socket there.
// Opening the lock reports a failure.
void MakeSocketFolder(const std::filesystem::path& folder) {
  std::filesystem::path made;
  for (const std::filesystem::path& part : folder) {
    made /= part;
    if (mkdir(made.c_str(), 0755) == 0) chmod(made.c_str(), 0755);
  }
}

}  // namespace

Result<std::unique_ptr<SocketServer>> SocketServer::Start(HostTiers& tiers,
                                                          SocketServerOptions options) {
  std::unique_ptr<SocketServer> server(new SocketServer(tiers, std::move(options)));
  if (Status listening = server->Lock().and_then([&] { return server->Listen(); }); !listening) {
    return Fail(listening.error());
  }
  server->acceptor_ = std::jthread(std::bind_front(&SocketServer::Accept, server.get()));
  return server;
}

SocketServer::SocketServer(HostTiers& tiers, SocketServerOptions options)
    : tiers_(tiers), options_(std::move(options)) {}

SocketServer::~SocketServer() {
  if (!listener_) return;
  unlink(options_.path.c_str());
  acceptor_.request_stop();
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_ = {};
  for (const Connection& connection : connections_) connection.channel.Shutdown();
  connections_.clear();
}

int64_t SocketServer::clients() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(std::set(client_ids_.begin(), client_ids_.end()));
}

// A socket outlasts a server that is killed, and so cannot say whether one is running. A lock can.
Status SocketServer::Lock() {
  if (const auto address = ipc::AddressOf(options_.path); !address) return Fail(address.error());
  const std::string path = options_.path.native();
  MakeSocketFolder(options_.path.parent_path());
  struct stat present{};
  if (lstat(path.c_str(), &present) == 0 && !S_ISSOCK(present.st_mode)) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("{} exists, and is not a socket", path));
  }
  lock_ =
      Descriptor(open((path + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (lock_ && flock(lock_.get(), LOCK_EX | LOCK_NB) == 0) return {};
  if (errno != EWOULDBLOCK) return FailToDo(ErrorCode::kIo, fmt::format("lock {}.lock", path));
  return Fail(ErrorCode::kUnavailable, fmt::format("another store is serving {}", path));
}

Status SocketServer::Listen() {
  const sockaddr_un address = ipc::AddressOf(options_.path).value();
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const char* path = options_.path.c_str();
  const auto failure = [&](std::string_view action) {
    return FailToDo(ErrorCode::kIo, fmt::format("{} {}", action, path));
  };
  if (ipc::IsInUse(address)) {
    return Fail(ErrorCode::kUnavailable, fmt::format("another program is using {}", path));
  }
  unlink(path);
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (bind(listener.get(), generic, sizeof address) != 0) return failure("make the socket");
  listener_ = std::move(listener);
  // Nobody can connect before listen, so the socket is never more open than this.
  if (options_.group && chown(path, static_cast<uid_t>(-1), *options_.group) != 0) {
    return failure("give the group, of which this user must be a member, the socket");
  }
  if (chmod(path, options_.group ? 0660 : 0600) != 0 || listen(listener_.get(), SOMAXCONN) != 0) {
    return failure("listen on");
  }
  return {};
}

void SocketServer::Accept(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    pollfd interest{listener_.get(), POLLIN};
    const bool waiting = poll(&interest, 1, kReapIntervalMilliseconds) > 0;
    connections_.remove_if([](const Connection& connection) { return connection.ended.load(); });
    if (!waiting || stop.stop_requested()) continue;
    Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    // With no descriptor to spare, the client stays in the queue, and poll would not wait.
    if (!socket) poll(nullptr, 0, kReapIntervalMilliseconds);
    if (!socket || connections_.size() >= kMaxConnections) continue;
    Connection& connection = connections_.emplace_back();
    connection.channel = ipc::Channel(std::move(socket));
    try {
      connection.thread = std::jthread([this, &connection] { Serve(connection); });
    } catch (const std::system_error&) {
      connection.ended = true;  // No thread to spare: the client misses.
    }
  }
}

void SocketServer::Serve(Connection& connection) {
  if (const Result<uint64_t> client = GreetClient(tiers_, connection.channel)) {
    std::unique_lock lock(mutex_);
    const auto entry = client_ids_.insert(*client);
    lock.unlock();
    ServeSession(tiers_, connection.channel, options_.on_call);
    lock.lock();
    client_ids_.erase(entry);
  }
  connection.channel.Shutdown();
  connection.ended = true;
}

}  // namespace kvkeep
