// Runs commands on one node or a cluster: pipelined on each node, on all nodes at once, following
// redirects, and never past the deadline. Thread-safe; handlers run on the caller's thread, with no
// lock held.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <utility>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"
#include "lib/store/remote/connection.h"
#include "lib/store/remote/protocol.h"
#include "lib/store/remote/slot_map.h"
#include "lib/store/remote/url.h"

namespace kvkeep::remote {

// What batches share.
struct Servers {
  Servers(const Url& url, std::shared_ptr<TlsContext> tls)
      : pool(url, std::move(tls)), slots(url.endpoint) {}

  ConnectionPool pool;
  SlotMap slots;
};

// Is given a command's index and its final reply, which may be an error. Returns whether that was a
// reply that it expected; if not, the command has failed.
using BatchHandler = std::function<bool(size_t, const Reply&)>;

// A command that fails does not stop the others. Returns the first failure.
Status RunBatch(Servers& servers, std::span<const Command> commands, Deadline deadline,
                const BatchHandler& handler);

Status RunOne(Servers& servers, const Command& command, Deadline deadline,
              const BatchHandler& handler);

// The handler for commands that answer with a count.
inline bool IsInteger(size_t /*index*/, const Reply& reply) {
  return reply.kind == Reply::Kind::kInteger;
}

// Asks which nodes hold keys now.
Result<std::set<Endpoint>> FindPrimaries(Servers& servers, Deadline deadline);

}  // namespace kvkeep::remote
