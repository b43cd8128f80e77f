#include "lib/store/remote/batch.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

namespace kvkeep::remote {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr std::string_view kAsking = "*1\r\n$6\r\nASKING\r\n";
constexpr std::string_view kClusterSlots = "*2\r\n$7\r\nCLUSTER\r\n$5\r\nSLOTS\r\n";

// Nodes disagree for a moment when a slot changes hands, so a long chase slows down.
constexpr int kAttemptsPerDelay = 4;
constexpr int kMaxAttempts = 100;
constexpr milliseconds kRetryDelay{10};
constexpr size_t kNodesAskedForMap = 3;

// What a reply that is still to come answers.
struct Awaited {
  enum class Kind { kCommand, kAsking, kMap };
  Kind kind;
  size_t index = 0;  // Of the command.
};

// This batch's traffic with one node.
struct Pipeline {
  std::unique_ptr<Connection> connection;  // Null once it has failed.
  std::deque<Awaited> awaited;
  Error failure;
  bool from_pool = false;  // If so, it may have died unnoticed, and gets a second chance.
  bool answered = false;
  bool reusable = true;
};

// One call. Each command is at all times in exactly one state: awaited on a pipeline, delayed,
// stranded or settled. A connection on which a reply is still awaited is closed at the end, so a
// late answer reaches nobody.
class Batch {
 public:
  Batch(Servers& servers, std::span<const Command> commands, Deadline deadline,
        const BatchHandler& handler)
      : pool_(servers.pool),
        slots_(servers.slots),
        commands_(commands),
        deadline_(deadline),
        handler_(handler),
        attempts_(commands.size()),
        num_unsettled_(commands.size()) {}

  // With no commands, it fetches the slot map.
  Status Run() {
    const Clock::time_point start = Clock::now();
    if (start >= deadline_ || !pool_.BeginCall(deadline_)) {
      return Fail(
          At(pool_.url().endpoint, {ErrorCode::kUnavailable, "the deadline left no time to ask"}));
    }
    if (commands_.empty() || !slots_.is_known()) RefreshMap();
    for (size_t i = 0; i < commands_.size(); ++i) Route(i);
    // A node that is silent for this long may have been replaced.
    suspect_at_ = start + (deadline_ - start) / 2;
    while (Reschedule() && Clock::now() < deadline_) Poll();
    Finish();
    pool_.EndCall();
    return status_;
  }

 private:
  static Error At(const Endpoint& node, Error error) {
    error.message = fmt::format("{}: {}", Describe(node), error.message);
    return error;
  }

  void Note(const Endpoint& node, const Error& error) {
    if (status_) status_ = Fail(At(node, error));
  }

  void SettleWithFailure(const Endpoint& node, const Error& error) {
    Note(node, error);
    --num_unsettled_;
  }

  Pipeline& PipelineTo(const Endpoint& node) {
    const auto [entry, is_new] = pipelines_.try_emplace(node);
    Pipeline& pipeline = entry->second;
    if (!is_new) return pipeline;
    if (slots_.IsStalled(node)) {
      pipeline.failure = {ErrorCode::kUnavailable, "stopped answering a moment ago"};
      return pipeline;
    }
    pipeline.connection = pool_.TakeIdle(node);
    pipeline.from_pool = pipeline.connection != nullptr;
    if (!pipeline.from_pool) pipeline.connection = pool_.Connect(node);
    return pipeline;
  }

  void Send(Pipeline& pipeline, Awaited awaited) {
    pipeline.awaited.push_back(awaited);
    if (awaited.kind != Awaited::Kind::kCommand) {
      pipeline.connection->Send(awaited.kind == Awaited::Kind::kMap ? kClusterSlots : kAsking);
      return;
    }
    const Command& command = commands_[awaited.index];
    pipeline.connection->Send(command.head);
    pipeline.connection->Send(command.payload);
    pipeline.connection->Send(command.tail);
  }

  Endpoint NodeOf(size_t index) const {
    const Command& command = commands_[index];
    return command.node ? *command.node : slots_.NodeOf(command.key);
  }

  void Route(size_t index) { Dispatch(index, NodeOf(index), /*asking=*/false); }

  // After ASK, a node that is importing a slot serves the one command that follows ASKING.
  void Dispatch(size_t index, const Endpoint& node, bool asking) {
    Pipeline& pipeline = PipelineTo(node);
    if (pipeline.connection == nullptr) {
      stranded_.emplace_back(index, node);
      return;
    }
    if (asking) Send(pipeline, {Awaited::Kind::kAsking});
    Send(pipeline, {Awaited::Kind::kCommand, index});
  }

  void AskForMap(const Endpoint& node) {
    Pipeline& pipeline = PipelineTo(node);
    if (pipeline.connection == nullptr) return;
    Send(pipeline, {Awaited::Kind::kMap});
    ++num_awaited_maps_;
  }

  // Asks several nodes, since any of them may be the one in trouble. Once in a batch.
  void RefreshMap() {
    if (std::exchange(refreshed_map_, true)) return;
    std::set<Endpoint> known = slots_.Primaries();
    known.insert(pool_.url().endpoint);
    std::erase_if(known, [&](const Endpoint& node) {
      const auto pipeline = pipelines_.find(node);
      return pipeline != pipelines_.end() && pipeline->second.connection == nullptr;
    });
    std::vector<Endpoint> chosen;
    std::ranges::sample(known, std::back_inserter(chosen), kNodesAskedForMap,
                        std::minstd_rand(Clock::now().time_since_epoch().count()));
    has_new_map_ = false;
    for (const Endpoint& node : chosen) AskForMap(node);
  }

  bool IsWaitingForMap() const { return num_awaited_maps_ > 0 && !has_new_map_; }

  // Moves delayed and stranded commands on. Returns whether there is anything left to wait for.
  bool Reschedule() {
    const Clock::time_point now = Clock::now();
    if (now >= retry_at_) {
      retry_at_ = Clock::time_point::max();
      for (const size_t index : std::exchange(delayed_, {})) Route(index);
    }
    const bool suspicious = now >= suspect_at_;
    if (suspicious) suspect_at_ = Clock::time_point::max();
    if ((suspicious || !stranded_.empty()) && slots_.is_cluster()) RefreshMap();
    // A stranded command goes on only if the map now names another node for it.
    while (!stranded_.empty() && !IsWaitingForMap()) {
      const auto [index, node] = std::move(stranded_.back());
      stranded_.pop_back();
      if (NodeOf(index) != node && ++attempts_[index] < kMaxAttempts) {
        Route(index);
      } else {
        SettleWithFailure(node, pipelines_.at(node).failure);
      }
    }
    return commands_.empty() ? IsWaitingForMap() : num_unsettled_ > 0;
  }

  void Poll() {
    std::vector<decltype(pipelines_)::value_type*> busy;
    std::vector<pollfd> sockets;
    auto wait = std::chrono::ceil<milliseconds>(std::min({deadline_, retry_at_, suspect_at_}) -
                                                Clock::now());
    for (auto& entry : pipelines_) {
      if (entry.second.awaited.empty()) continue;
      busy.push_back(&entry);
      sockets.push_back(entry.second.connection->interest());
      if (sockets.back().fd < 0) wait = std::min(wait, milliseconds(1));  // For the resolver.
    }
    poll(sockets.data(), sockets.size(), std::clamp<int64_t>(wait.count(), 0, 1000));
    for (size_t i = 0; i < busy.size() && Clock::now() < deadline_; ++i) {
      Advance(busy[i]->first, busy[i]->second, sockets[i].revents);
    }
  }

  void Advance(const Endpoint& node, Pipeline& pipeline, short events) {
    const Status status = pipeline.connection->Advance(
        events, [&](const Reply& reply) { OnReply(node, pipeline, reply); });
    if (status) return;
    // Whatever broke this connection, such as a restart, has probably broken the idle ones too.
    pool_.DropIdle(node);
    pipeline.failure = status.error();
    pipeline.connection.reset();
    if (std::exchange(pipeline.from_pool, false)) pipeline.connection = pool_.Connect(node);
    for (const Awaited awaited : std::exchange(pipeline.awaited, {})) {
      if (pipeline.connection != nullptr) {
        Send(pipeline, awaited);
      } else if (awaited.kind == Awaited::Kind::kCommand) {
        stranded_.emplace_back(awaited.index, node);
      } else if (awaited.kind == Awaited::Kind::kMap) {
        --num_awaited_maps_;
      }
    }
  }

  void OnReply(const Endpoint& node, Pipeline& pipeline, const Reply& reply) {
    // After a failover behind a host name, only a new connection reaches the new primary.
    if (pipeline.awaited.empty() || reply.IsError("READONLY")) pipeline.reusable = false;
    if (pipeline.awaited.empty()) return;
    const Awaited awaited = pipeline.awaited.front();
    pipeline.awaited.pop_front();
    pipeline.answered = true;
    if (awaited.kind == Awaited::Kind::kMap) {
      --num_awaited_maps_;
      if (slots_.Learn(reply, node)) {
        has_new_map_ = true;
      } else {
        pipeline.failure = ErrorFromReply(reply, pool_.url().password);
      }
    } else if (awaited.kind == Awaited::Kind::kCommand && !Retry(node, awaited.index, reply)) {
      if (!handler_(awaited.index, reply)) {
        Note(node, ErrorFromReply(reply, pool_.url().password));
        pipeline.reusable =
            pipeline.reusable && reply.IsError();  // Otherwise it may be out of step.
      }
      --num_unsettled_;
    }
  }

  // Arranges for another try if `reply` calls for one.
  bool Retry(const Endpoint& node, size_t index, const Reply& reply) {
    if (reply.IsError("CLUSTERDOWN")) {  // This node may have left, or be cut off from the rest.
      pipelines_.at(node).failure = ErrorFromReply(reply, pool_.url().password);
      stranded_.emplace_back(index, node);
      return true;
    }
    const std::optional<Redirect> redirect = ParseRedirect(reply, node);
    if ((!redirect && !reply.IsError("TRYAGAIN")) || ++attempts_[index] >= kMaxAttempts) {
      return false;
    }
    if (redirect && redirect->moved) {
      slots_.Learn(*redirect);
      // Slots seldom move alone. The map goes ahead of the command, so it costs no round trip.
      if (!std::exchange(asked_after_move_, true)) AskForMap(redirect->node);
    }
    if (redirect && attempts_[index] % kAttemptsPerDelay != 0) {
      Dispatch(index, redirect->node, /*asking=*/!redirect->moved);
    } else {
      delayed_.push_back(index);
      retry_at_ = std::min(retry_at_, Clock::now() + kRetryDelay);
    }
    return true;
  }

  // Gives each unsettled command its cause, and returns the connections that are in step to the
  // pool.
  void Finish() {
    const bool unfinished = commands_.empty() ? !has_new_map_ : num_unsettled_ > 0;
    const bool any_answered =
        std::ranges::any_of(pipelines_, [](const auto& entry) { return entry.second.answered; });
    const Error late{ErrorCode::kUnavailable, "did not answer by the deadline"};
    const Error late_handshake{late.code, late.message + " (is that its TLS port?)"};
    for (auto& [node, pipeline] : pipelines_) {
      if (pipeline.awaited.empty()) {
        if (unfinished && !pipeline.failure.message.empty()) Note(node, pipeline.failure);
        if (pipeline.connection && pipeline.reusable)
          pool_.Return(node, std::move(pipeline.connection));
      } else if (unfinished) {
        Note(node, pipeline.connection->is_handshaking() ? late_handshake : late);
        if (pipeline.answered) continue;
        pool_.DropIdle(node);
        // That others answered shows that the fault is this node's, and not the deadline's.
        if (any_answered) slots_.MarkStalled(node);
      }
    }
    if (unfinished) Note(pool_.url().endpoint, late);
    pipelines_.clear();
  }

  ConnectionPool& pool_;
  SlotMap& slots_;
  const std::span<const Command> commands_;
  const Deadline deadline_;
  const BatchHandler& handler_;

  std::map<Endpoint, Pipeline> pipelines_;
  std::vector<int> attempts_;  // [command]
  size_t num_unsettled_;
  Status status_;

  std::vector<size_t> delayed_;
  Clock::time_point retry_at_ = Clock::time_point::max();
  // Commands whose node failed. They wait for a new map, which may name a successor.
  std::vector<std::pair<size_t, Endpoint>> stranded_;

  Clock::time_point suspect_at_;
  int num_awaited_maps_ = 0;
  bool has_new_map_ = false;
  bool refreshed_map_ = false;
  bool asked_after_move_ = false;
};

}  // namespace

Status RunBatch(Servers& servers, std::span<const Command> commands, Deadline deadline,
                const BatchHandler& handler) {
  if (commands.empty()) return {};
  return Batch(servers, commands, deadline, handler).Run();
}

Status RunOne(Servers& servers, const Command& command, Deadline deadline,
              const BatchHandler& handler) {
  return RunBatch(servers, {&command, 1}, deadline, handler);
}

Result<std::set<Endpoint>> FindPrimaries(Servers& servers, Deadline deadline) {
  return Batch(servers, {}, deadline, {}).Run().map([&] { return servers.slots.Primaries(); });
}

}  // namespace kvkeep::remote
