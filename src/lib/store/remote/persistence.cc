#include "lib/store/remote/persistence.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <optional>
#include <string_view>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep::remote {
namespace {

// Of text such as "a=1,b=2", or lines such as "a:1".
std::map<std::string, std::string, std::less<>> SplitFields(std::string_view text, char separator,
                                                            char equals) {
  std::map<std::string, std::string, std::less<>> fields;
  while (!text.empty()) {
    const std::string_view field = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(field.size() + 1, text.size()));
    if (const size_t at = field.find(equals); at != std::string_view::npos) {
      fields.emplace(field.substr(0, at), Trim(field.substr(at + 1)));
    }
  }
  return fields;
}

// After a round that wrote files, so that a stream of erasures does not keep a server forking.
constexpr Deadline::duration kShortestRoundPause = std::chrono::seconds(1);
constexpr Deadline::duration kLongestRoundPause = std::chrono::seconds(30);

// True if both are, and otherwise the first failure or false.
Result<bool> BothDone(const Result<bool>& first, const Result<bool>& second) {
  if (!first) return first;
  return second.map([&](bool done) { return *first && done; });
}

bool MayHaveSnapshot(const NodeInfo& info) {
  // CONFIG RESETSTAT clears the count, but not the time, which is the start's until a save.
  const int64_t started_s =
      info.Number("server_time_usec") / 1'000'000 - info.Number("uptime_in_seconds");
  // A server with an append-only file does not load a snapshot, so INFO says nothing of an old one.
  return info.Number("rdb_saves") > 0 || info.Number("rdb_last_save_time") > started_s + 1 ||
         info.Number("rdb_last_load_keys_loaded") > 0 || info.Number("aof_enabled") == 1;
}

}  // namespace

NodeInfo::NodeInfo(Endpoint node, std::string_view text)
    : node_(std::move(node)), fields_(SplitFields(text, '\n', ':')) {}

Result<NodeInfo> NodeInfo::Ask(Servers& servers, const Endpoint& node, std::string_view section,
                               Deadline deadline) {
  std::string text;
  const Command ask{.node = node, .head = Encode({"INFO", section})};
  const Status status = RunOne(servers, ask, deadline, [&](size_t, const Reply& reply) {
    text = reply.text;
    return reply.kind == Reply::Kind::kString;
  });
  return status.map([&] { return NodeInfo(node, text); });
}

std::string NodeInfo::Text(std::string_view field) const {
  const auto found = fields_.find(field);
  return found == fields_.end() ? "" : found->second;
}

int64_t NodeInfo::Number(std::string_view field) const {
  const std::string text = Text(field);
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::vector<Endpoint> NodeInfo::Replicas() const {
  std::vector<Endpoint> replicas;
  for (int i = 0; fields_.contains("slave" + std::to_string(i)); ++i) {
    auto replica = SplitFields(Text("slave" + std::to_string(i)), ',', '=');
    // The address is as the node sees it.
    const bool beside = replica["ip"] == "127.0.0.1" || replica["ip"] == "::1";
    // A tool that only downloads a snapshot has no port.
    if (const std::optional<Endpoint> endpoint = MakeEndpoint(
            beside ? node_.host : replica["ip"], ParseNumber(replica["port"]).value_or(0))) {
      replicas.push_back(*endpoint);
    }
  }
  return replicas;
}

Result<bool> Persistence::Continue(Deadline deadline) {
  if (std::chrono::steady_clock::now() < next_round_at_) return false;
  Result<bool> done =
      FindPrimaries(servers_, deadline).and_then([&](const std::set<Endpoint>& primaries) {
        visited_ = primaries;
        Result<bool> all = true;
        for (const Endpoint& node : primaries) all = BothDone(all, VisitPrimary(node, deadline));
        return all;
      });
  if (!done) {
    return Fail(done.error().code, "cannot make an erasure durable: " + done.error().message);
  }
  if (*done) {
    positions_.clear();
    awaited_.clear();
    if (writing_since_) {
      const Deadline now = std::chrono::steady_clock::now();
      next_round_at_ =
          now + std::clamp(now - *writing_since_, kShortestRoundPause, kLongestRoundPause);
      writing_since_.reset();
    }
  }
  return done;
}

Result<bool> Persistence::VisitPrimary(const Endpoint& node, Deadline deadline) {
  const Result<NodeInfo> info = NodeInfo::Ask(servers_, node, "default", deadline);
  if (!info) return Fail(info.error());
  const Position now{info->Text("master_replid"), info->Number("master_repl_offset")};
  const Position position = positions_.try_emplace(node, now).first->second;
  if (position.replication_id == now.replication_id) return Visit(*info, position, deadline);
  // It has restarted or been replaced. The caller makes lost changes again before its next call.
  positions_.clear();
  awaited_.clear();
  return false;
}

// A file holds the changes only if it was begun after its node had applied them, so that comes
// first.
Result<bool> Persistence::Visit(const NodeInfo& info, const Position& position, Deadline deadline) {
  if (info.Text("master_replid") != position.replication_id ||
      info.Number("master_repl_offset") < position.offset) {
    return false;
  }
  Result<bool> done = RewriteFiles(info, deadline);
  for (const Endpoint& replica : info.Replicas()) {
    if (!visited_.insert(replica).second) continue;
    const Result<NodeInfo> its = NodeInfo::Ask(servers_, replica, "default", deadline);
    done = BothDone(done, its ? Visit(*its, position, deadline) : Fail(its.error()));
  }
  return done;
}

Result<bool> Persistence::RewriteFiles(const NodeInfo& info, Deadline deadline) {
  static constexpr FileKind kSnapshot{"BGSAVE", "rdb_saves", "rdb_bgsave_in_progress"};
  static constexpr FileKind kLog{"BGREWRITEAOF", "aof_rewrites", "aof_rewrite_in_progress"};
  if (info.Text(kSnapshot.begun).empty()) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("{} does not count its snapshots, as Valkey and Redis 7 do",
                            Describe(info.node())));
  }
  const Awaited first{.snapshot = MayHaveSnapshot(info) ? info.Number(kSnapshot.begun) + 1 : 0,
                      .log = info.Number("aof_enabled") == 1 ? info.Number(kLog.begun) + 1 : 0,
                      .since_s = info.Number("server_time_usec") / 1'000'000};
  Awaited& awaited = awaited_.try_emplace(info.Text("run_id"), first).first->second;
  // A save that was cancelled leaves the status as it was. The time may be a cached one.
  const bool saved = info.Text("rdb_last_bgsave_status") == "ok" &&
                     info.Number("rdb_last_save_time") >= awaited.since_s - 1;
  // A server writes one file at a time.
  Result<bool> done =
      Rewrite(info, kLog, info.Text("aof_last_bgrewrite_status") == "ok", awaited.log, deadline);
  return done == true ? Rewrite(info, kSnapshot, saved, awaited.snapshot, deadline) : done;
}

Result<bool> Persistence::Rewrite(const NodeInfo& info, const FileKind& kind, bool succeeded,
                                  int64_t& awaited, Deadline deadline) {
  if (awaited == 0) return true;
  const int64_t begun = info.Number(kind.begun);
  awaited = std::min(awaited, begun + 1);  // The count may have been reset.
  // The left side counts the writes that have ended.
  if (begun - info.Number(kind.running) >= awaited) {
    awaited = succeeded ? 0 : begun + 1;
    if (succeeded) return true;
    return Fail(ErrorCode::kIo,
                fmt::format("{}: {} failed; see its log", Describe(info.node()), kind.command));
  }
  if (info.Number(kind.running) == 1) return false;
  const Command start{.node = info.node(), .head = Encode({kind.command})};
  return RunOne(servers_, start, deadline,
                [](size_t, const Reply& reply) {
                  // It is writing one file or the other, and a later call asks again.
                  return !reply.IsError() ||
                         reply.text.find("in progress") != std::string_view::npos ||
                         reply.text.find("child process") != std::string_view::npos;
                })
      .map([&] {
        if (!writing_since_) writing_since_ = std::chrono::steady_clock::now();
        return false;
      });
}

}  // namespace kvkeep::remote
