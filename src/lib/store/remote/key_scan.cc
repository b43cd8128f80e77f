#include "lib/store/remote/key_scan.h"

#include <chrono>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "lib/store/remote/format.h"

namespace kvkeep::remote {
namespace {

// An expiry that is this close to the right one is left as it is, so that sweeps write nothing.
constexpr std::chrono::milliseconds kExpirySlack{500};

}  // namespace

Result<bool> KeyScan::Continue(Servers& servers, Deadline deadline, const Handler& handler) {
  const Deadline start = std::chrono::steady_clock::now();
  const Deadline pause_at =
      pace_ == Pace::kInSlices ? start + (deadline - start) / 4 : Deadline::max();
  const Status status = Scan(servers, pause_at, deadline, handler);
  // A server that failed early on was not merely slow. It may restart, which voids its cursor.
  const bool early = std::chrono::steady_clock::now() < start + (deadline - start) / 2;
  if (!status && early) cursors_.clear();
  return status.map([&] { return cursors_.empty(); });
}

Status KeyScan::Scan(Servers& servers, Deadline pause_at, Deadline deadline,
                     const Handler& handler) {
  const Result<std::set<Endpoint>> primaries = FindPrimaries(servers, deadline);
  if (!primaries) return Fail(primaries.error());
  // A node that was replaced since the last call has left its keys to another.
  const auto is_gone = [&](const auto& entry) { return !primaries->contains(entry.first); };
  if (std::erase_if(cursors_, is_gone) > 0 || cursors_.empty()) {
    for (const Endpoint& node : *primaries) cursors_[node] = "0";
  }
  std::set<Endpoint> nodes;
  for (const auto& [node, cursor] : cursors_) nodes.insert(node);
  // A node that fails drops out of `nodes`, and the others go on.
  Status status;
  do {
    Status step = Step(servers, nodes, deadline, handler);
    if (status) status = std::move(step);
  } while (!nodes.empty() && std::chrono::steady_clock::now() < pause_at);
  return status;
}

Status KeyScan::Step(Servers& servers, std::set<Endpoint>& nodes, Deadline deadline,
                     const Handler& handler) {
  std::vector<Command> scans;
  for (const Endpoint& node : std::exchange(nodes, {})) {
    scans.push_back(
        {.node = node,
         .head = Encode({"SCAN", cursors_.at(node), "MATCH", prefix_ + "*", "COUNT", "1000"})});
  }
  std::map<Endpoint, std::string> next_cursors;
  std::vector<std::string> keys;
  // Half of the time, so that a stalled node leaves some for the keys that the others found.
  const Deadline now = std::chrono::steady_clock::now();
  const Deadline scan_deadline = scans.size() > 1 ? now + (deadline - now) / 2 : deadline;
  Status scanned = RunBatch(servers, scans, scan_deadline, [&](size_t i, const Reply& page) {
    if (page.elements.size() != 2 || page.elements[0].text.empty()) return false;
    next_cursors[*scans[i].node] = page.elements[0].text;
    for (const Reply& key : page.elements[1].elements) {
      if (key.text.starts_with(prefix_)) keys.emplace_back(key.text);
    }
    return true;
  });
  if (Status handled = keys.empty() ? Status() : handler(keys); !handled) return handled;
  // Cursors move on only once their keys are handled, so that a failure skips none.
  for (auto& [node, cursor] : next_cursors) {
    if (cursor == "0") {
      cursors_.erase(node);
    } else {
      cursors_[node] = std::move(cursor);
      nodes.insert(node);
    }
  }
  return scanned;
}

Status OwnerEraser::Erase(const std::set<OwnerTag>& owners, Deadline deadline) {
  Pass pass = TakePass(owners);
  const auto unlink_theirs = [&](std::span<const std::string> keys) {
    std::vector<Command> unlinks;
    for (const std::string& key : keys) {
      const std::optional<BlockName> name = ParseBlockKey(key);
      if (name && owners.contains(name->owner)) unlinks.push_back(KeyCommand("UNLINK", key));
    }
    pass.found_any = pass.found_any || !unlinks.empty();
    return RunBatch(servers_, unlinks, deadline, IsInteger);
  };
  // Resharding can carry a key from a node that is not yet scanned to one that is, so the job is
  // done only when a whole pass finds nothing.
  do {
    if (const Result<bool> done = pass.scan.Continue(servers_, deadline, unlink_theirs); !done) {
      const std::scoped_lock lock(mutex_);
      interrupted_.insert_or_assign(owners, std::move(pass));
      return Fail(done.error());
    }
  } while (std::exchange(pass.found_any, false));

  return RunBatch(servers_, KeyCommands("UNLINK", owners, QuotaKey), deadline, IsInteger);
}

OwnerEraser::Pass OwnerEraser::TakePass(const std::set<OwnerTag>& owners) {
  const std::scoped_lock lock(mutex_);
  if (auto saved = interrupted_.extract(owners)) return std::move(saved.mapped());
  // SCAN takes one pattern, so several owners share a scan of all blocks.
  return {KeyScan(owners.size() == 1 ? OwnerPrefix(*owners.begin()) : BlockPrefix(),
                  KeyScan::Pace::kToTheDeadline)};
}

Result<bool> LimitEnforcer::Continue(const Quotas& quota_bytes, Deadline deadline) {
  return scan_.Continue(servers_, deadline, [&](std::span<const std::string> keys) {
    return Enforce(keys, quota_bytes, deadline);
  });
}

Status LimitEnforcer::Enforce(std::span<const std::string> keys, const Quotas& quota_bytes,
                              Deadline deadline) {
  std::vector<Found> blocks;
  for (const std::string& key : keys) {
    const std::optional<BlockName> name = ParseBlockKey(key);
    const auto quota = name ? quota_bytes.find(name->owner) : quota_bytes.end();
    if (quota != quota_bytes.end() && (ttl_.count() > 0 || quota->second > 0)) {
      blocks.push_back({*name});
    }
  }
  if (blocks.empty()) return {};
  if (Status inspected = Inspect(blocks, deadline); !inspected) return inspected;

  std::vector<Command> changes;
  std::map<OwnerTag, std::vector<QuotaIndex::Entry>> counted;
  for (const auto& [name, header, expires_in] : blocks) {
    if (!header) continue;
    const std::string key = BlockKey(name);
    const std::chrono::milliseconds left = TimeLeft(header->used_at, ttl_);
    if (left.count() <= 0) {
      changes.push_back(KeyCommand("UNLINK", key));
      continue;
    }
    // LT only ever shortens, even if another server sweeps with a shorter TTL meanwhile.
    if (expires_in.count() < 0 || expires_in > left + kExpirySlack) {
      changes.push_back(KeyCommand("PEXPIRE", key, std::to_string(left.count()), "LT"));
    }
    if (quota_bytes.at(name.owner) > 0) {
      counted[name.owner].push_back({name.id, kHeaderBytes + header->payload_bytes});
    }
  }
  Status status = RunBatch(servers_, changes, deadline, IsInteger);
  for (const auto& [owner, entries] : counted) {
    if (!status) break;
    status = index_.Admit(owner, quota_bytes.at(owner), entries, QuotaIndex::Recency::kOldestIfNew,
                          deadline);
  }
  return status;
}

// A read would make each block the server's most recently used. So a node's commands go between two
// that turn this off and on again, which a server may refuse. A connection that has not answered
// all of them is closed.
Status LimitEnforcer::Inspect(std::vector<Found>& blocks, Deadline deadline) {
  std::set<Endpoint> nodes;
  for (const Found& block : blocks) nodes.insert(servers_.slots.NodeOf(BlockKey(block.name)));
  std::vector<Command> commands;
  const auto set_no_touch = [&](std::string_view mode) {
    for (const Endpoint& node : nodes) {
      commands.push_back({.node = node, .head = Encode({"CLIENT", "NO-TOUCH", mode})});
    }
  };
  set_no_touch("ON");
  for (const Found& block : blocks) {
    const std::string key = BlockKey(block.name);
    commands.push_back(KeyCommand("GETRANGE", key, "0", std::to_string(kHeaderBytes - 1)));
    commands.push_back(KeyCommand("PTTL", key));
  }
  set_no_touch("OFF");
  return RunBatch(servers_, commands, deadline, [&](size_t i, const Reply& reply) {
    if (commands[i].node) return true;
    const size_t at = i - nodes.size();
    Found& block = blocks[at / 2];
    if (at % 2 == 1) {
      block.expires_in = std::chrono::milliseconds(reply.integer);
      return IsInteger(i, reply);
    }
    if (reply.kind != Reply::Kind::kString) return reply.IsError("WRONGTYPE");
    block.header = DecodeHeader(reply.text);
    return true;
  });
}

}  // namespace kvkeep::remote
