// What servers say of their replication and their files, and making erasures durable by it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/remote/batch.h"

namespace kvkeep::remote {

// What one server says of itself in INFO. A plain value.
class NodeInfo {
 public:
  NodeInfo(Endpoint node, std::string_view text);

  // "default" has all that any caller needs.
  static Result<NodeInfo> Ask(Servers& servers, const Endpoint& node, std::string_view section,
                              Deadline deadline);

  const Endpoint& node() const { return node_; }

  // Empty, and 0, for a field that it lacks.
  std::string Text(std::string_view field) const;
  int64_t Number(std::string_view field) const;

  // Those that are connected to it.
  std::vector<Endpoint> Replicas() const;

 private:
  Endpoint node_;
  std::map<std::string, std::string, std::less<>> fields_;
};

// Sees to it that what the primaries have done so far cannot be undone by a restart or a failover:
// every connected replica has applied it, and every snapshot or append-only file that any of them
// may have is written anew. A server that has neither is not made to write one. Not thread-safe.
class Persistence {
 public:
  explicit Persistence(Servers& servers) : servers_(servers) {}

  // Never waits for a server's work. Once it has returned true, the next call starts a new round,
  // after a pause if this one wrote files.
  Result<bool> Continue(Deadline deadline);

 private:
  // An offset in a primary's stream of changes.
  struct Position {
    std::string replication_id;
    int64_t offset = 0;
  };

  // For each file, which of the server's writes of it is the first to begin after the changes were
  // applied. 0 if none is needed any more.
  struct Awaited {
    int64_t snapshot = 0;
    int64_t log = 0;
    int64_t since_s = 0;  // By the server's clock.
  };

  struct FileKind {
    const char* command;
    const char* begun;    // INFO's count of the writes that have begun.
    const char* running;  // And whether one is under way.
  };

  Result<bool> VisitPrimary(const Endpoint& node, Deadline deadline);
  Result<bool> Visit(const NodeInfo& info, const Position& position, Deadline deadline);
  Result<bool> RewriteFiles(const NodeInfo& info, Deadline deadline);
  Result<bool> Rewrite(const NodeInfo& info, const FileKind& kind, bool succeeded, int64_t& awaited,
                       Deadline deadline);

  Servers& servers_;
  std::map<Endpoint, Position> positions_;  // Of each primary, when this round first saw it.
  std::map<std::string, Awaited> awaited_;  // By the id of a server's run.
  std::set<Endpoint> visited_;              // In this call.
  std::optional<Deadline> writing_since_;   // In this round.
  Deadline next_round_at_ = Deadline::min();
};

}  // namespace kvkeep::remote
