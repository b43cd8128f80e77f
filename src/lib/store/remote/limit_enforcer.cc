#include "lib/store/remote/limit_enforcer.h"

#include <set>

namespace kvkeep::remote {
namespace {

// An expiry that is this close to the right one is left as it is, so that sweeps write nothing.
constexpr std::chrono::milliseconds kExpirySlack{500};

}  // namespace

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
    if (expires_in.count() < 0 || expires_in > left + kExpirySlack) {
      changes.push_back(
          {.key = key, .head = Encode({"PEXPIRE", key, std::to_string(left.count()), "LT"})});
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
    commands.push_back(
        {.key = key, .head = Encode({"GETRANGE", key, "0", std::to_string(kHeaderBytes - 1)})});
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
