#include "lib/store/remote/remote_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <utility>
#include <vector>

#include "lib/base/check.h"
#include "lib/store/remote/batch.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/key_scan.h"
#include "lib/store/remote/persistence.h"
#include "lib/store/remote/quota_index.h"

namespace kvkeep {
namespace remote {
namespace {

using std::chrono::milliseconds;
using Kind = Reply::Kind;

constexpr std::chrono::seconds kInfoTimeout{1};

// KEYS[1] is the record; ARGV holds the expected and the desired value, and the size limit. A
// malformed record counts as none. Finding the desired value is a success, because the command may
// be sent twice. DEL comes first since a script that has written may go on when memory is full.
constexpr std::string_view kSwapScript = R"(
local now = redis.pcall('GET', KEYS[1])
if type(now) ~= 'string' or #now > tonumber(ARGV[3]) then now = '' end
if now ~= ARGV[1] then return now == ARGV[2] and 1 or 0 end
redis.call('DEL', KEYS[1])
if ARGV[2] ~= '' then redis.call('SET', KEYS[1], ARGV[2]) end
return 1)";

bool IsNotOurKind(const Reply& reply) {
  return reply.IsError("WRONGTYPE") || reply.kind == Kind::kTooLarge;
}

class RemoteStore final : public BlockStore {
 public:
  RemoteStore(const Url& url, std::shared_ptr<TlsContext> tls, const RemoteStoreOptions& options)
      : options_(options.store),
        owners_key_(options.group ? OwnersKey(*options.group) : ""),
        servers_(url, std::move(tls)) {}

  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                              Deadline deadline) override {
    if (is_stale_replica_ && IsStaleReplica(deadline)) {
      return Fail(ErrorCode::kUnavailable, "the server is a replica that has lost its primary");
    }
    const std::vector<Command> gets = KeyCommands("GET", names, SecretKey);
    std::vector<std::string> records(names.size());
    const Status status = RunBatch(servers_, gets, deadline, [&](size_t i, const Reply& reply) {
      if (IsNotOurKind(reply) ||
          (reply.kind == Kind::kString && reply.text.size() > kMaxSecretRecordBytes)) {
        ++damaged_entries_;  // SwapSecret will overwrite it.
        return true;
      }
      if (reply.kind == Kind::kString) records[i] = reply.text;
      return reply.kind == Kind::kString || reply.kind == Kind::kNil;
    });
    return status.map([&] { return std::move(records); });
  }

  std::map<Digest, std::string> SecretsInMemory() const override { return {}; }

  Result<std::optional<std::map<Digest, std::string>>> ListSecrets(Deadline deadline) override {
    const Result<bool> done =
        secret_scan_.Continue(servers_, deadline, [&](std::span<const std::string> keys) {
          std::vector<Digest> names;
          for (const std::string& key : keys) {
            if (const std::optional<Digest> name = ParseSecretKey(key)) names.push_back(*name);
          }
          return GetSecrets(names, deadline).map([&](std::vector<std::string> records) {
            for (size_t i = 0; i < names.size(); ++i) listed_[names[i]] = std::move(records[i]);
          });
        });
    return done.map([&](bool whole) {
      return whole ? std::optional(std::exchange(listed_, {})) : std::nullopt;
    });
  }

  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired,
                          Deadline deadline) override {
    KVKEEP_CHECK(desired.size() <= kMaxSecretRecordBytes);
    // This look keeps the script from taking a record that was `desired` all along for its own.
    const Result<std::string> current = GetSecret(name, deadline);
    if (!current) return Fail(current.error());
    if (*current != expected) return false;

    const Command swap = ScriptCommand(kSwapScript, SecretKey(name), expected, desired,
                                       std::to_string(kMaxSecretRecordBytes));
    bool swapped = false;
    const Status status = RunOne(servers_, swap, deadline, [&](size_t, const Reply& reply) {
      swapped = reply.integer == 1;
      return reply.kind == Kind::kInteger;
    });
    return status.map([&] { return swapped; });
  }

  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Deadline deadline) override {
    return AskOfEach("TOUCH", names, quota_index_.Touch(names), deadline);
  }

  Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline deadline) override {
    return AskOfEach("EXISTS", names, std::nullopt, deadline);
  }

  Status Read(std::span<const BlockName> names, Deadline deadline,
              const std::function<void(size_t, const StoredBlock&)>& found) override {
    const std::vector<Command> gets = KeyCommands("GET", names, BlockKey);
    std::vector<Command> unlinks;
    Status status = RunBatch(servers_, gets, deadline, [&](size_t i, const Reply& reply) {
      if (reply.kind != Kind::kString && !IsNotOurKind(reply)) return reply.kind == Kind::kNil;
      const auto block =
          reply.kind == Kind::kString ? DecodeBlock(names[i], reply.text) : std::nullopt;
      if (!block) ++damaged_entries_;
      // A replica with a longer TTL may have written it.
      if (block && TimeLeft(block->used_at, options_.ttl) > milliseconds(0)) {
        found(i, *block);
      } else {
        unlinks.push_back(KeyCommand("UNLINK", gets[i].key));
      }
      return true;
    });
    // If this fails, the next read finds them again.
    std::ignore = RunBatch(servers_, unlinks, deadline, IsInteger);
    return status;
  }

  Status Write(std::span<const StoredBlock> blocks, int64_t quota_bytes,
               Deadline deadline) override {
    // Asks first which blocks the server lacks, so that no payload is sent in vain.
    std::vector<Command> checks;
    std::vector<QuotaIndex::Entry> entries;
    int64_t bytes = 0;
    for (const StoredBlock& block : blocks) {
      if (block.payload.size() > kMaxPayloadBytes) {
        return Fail(ErrorCode::kUnsupported,
                    fmt::format("a block of {} bytes is past the remote cache's limit of {}",
                                block.payload.size(), kMaxPayloadBytes));
      }
      // As far as they fit beside those before them: a prompt's start is worth most.
      entries.push_back({block.name.id, kHeaderBytes + std::ssize(block.payload)});
      bytes += entries.back().bytes;
      if (quota_bytes > 0 && bytes > quota_bytes) {
        entries.pop_back();
        break;
      }
      checks.push_back(KeyCommand("EXISTS", BlockKey(block.name)));
    }
    // Half of the time, so that a stalled node leaves some for the others' payloads.
    const Deadline now = std::chrono::steady_clock::now();
    const Deadline check_by = servers_.slots.is_cluster() ? now + (deadline - now) / 2 : deadline;
    std::vector<const StoredBlock*> absent;
    const Status checked = RunBatch(servers_, checks, check_by, [&](size_t i, const Reply& reply) {
      if (reply.kind == Kind::kInteger && reply.integer == 0) absent.push_back(&blocks[i]);
      return reply.kind == Kind::kInteger;
    });
    const auto admit = [&] {
      if (quota_bytes <= 0 || absent.empty()) return Status();
      return quota_index_.Admit(blocks.front().name.owner, quota_bytes, entries,
                                QuotaIndex::Recency::kLatest, deadline);
    };
    // Again afterwards, since another server may have evicted them before they were there.
    const Status stored = admit().and_then([&] { return Store(absent, deadline); }).and_then(admit);
    return checked ? stored : checked;
  }

  Status Flush() override { return {}; }  // How long blocks last is a setting of the server.

  Status Remove(const BlockName& name, Deadline deadline) override {
    return RunOne(servers_, KeyCommand("UNLINK", BlockKey(name)), deadline, IsInteger);
  }

  Status EraseOwners(const std::set<OwnerTag>& owners, Deadline deadline) override {
    quota_index_.Forget(owners);
    return eraser_.Erase(owners, deadline).map([&] {
      if (owners_key_.empty()) return;
      std::vector<Command> removals;
      removals.reserve(owners.size());
      for (const OwnerTag& owner : owners)
        removals.push_back(KeyCommand("SREM", owners_key_, ToHex(owner)));
      // One that stays on the list is only erased again.
      std::ignore = RunBatch(servers_, removals, deadline, IsInteger);
    });
  }

  Result<std::set<OwnerTag>> ListOwners(Deadline deadline) override {
    std::set<OwnerTag> owners;
    if (owners_key_.empty()) return owners;
    // With a count past the set's size, this gives all of it.
    const Command list = KeyCommand("SRANDMEMBER", owners_key_, "500000");
    const Status status = RunOne(servers_, list, deadline, [&](size_t, const Reply& reply) {
      for (const Reply& member : reply.elements) {
        if (const std::optional<OwnerTag> owner = ParseOwner(member.text)) owners.insert(*owner);
      }
      return reply.kind == Kind::kArray || reply.IsError("WRONGTYPE");
    });
    return status.map([&] { return std::move(owners); });
  }

  Result<bool> PersistErasures(Deadline deadline) override {
    return persistence_.Continue(deadline);
  }

  Result<bool> EnforceLimits(const std::map<OwnerTag, int64_t>& quota_bytes,
                             Deadline deadline) override {
    return limit_enforcer_.Continue(quota_bytes, deadline);
  }

  // The server expires blocks. But a replica that has lost its primary goes on answering, with
  // secrets that may have been replaced, and this is the regular call that can look for that.
  Status Expire() override {
    const Deadline deadline = std::chrono::steady_clock::now() + kInfoTimeout;
    if (!servers_.slots.is_cluster()) IsStaleReplica(deadline);
    return {};
  }

  Result<std::vector<std::string>> OtherNumericsIds(Deadline deadline) override {
    const Command list = KeyCommand("SRANDMEMBER", NumericsKey(), "64");
    std::set<std::string> ids;
    bool damaged = false;
    Status status = RunOne(servers_, list, deadline, [&](size_t, const Reply& reply) {
      for (const Reply& id : reply.elements) {
        if (id.text != options_.numerics_id) ids.insert(Printable(id.text));
      }
      damaged = reply.IsError("WRONGTYPE");
      return damaged || reply.kind == Kind::kArray;
    });
    if (damaged) {
      ++damaged_entries_;
      status = RunOne(servers_, KeyCommand("UNLINK", list.key), deadline, IsInteger);
    }
    return status.map([&] { return std::vector(ids.begin(), ids.end()); });
  }

  BlockStoreStats stats() const override {
    return {.evicted_blocks = quota_index_.evicted_blocks(),
            .written_bytes = written_bytes_,
            .damaged_entries = damaged_entries_};
  }

 private:
  // Sends a command that answers 1 for a key that is there, for the last name first. `also` goes
  // with them, and its answer does not count.
  Result<std::vector<bool>> AskOfEach(const char* verb, std::span<const BlockName> names,
                                      std::optional<Command> also, Deadline deadline) {
    std::vector<Command> commands = KeyCommands(verb, std::views::reverse(names), BlockKey);
    if (also) commands.push_back(std::move(*also));
    std::vector<bool> present(names.size());
    size_t num_answered = 0;
    const Status status = RunBatch(servers_, commands, deadline, [&](size_t i, const Reply& reply) {
      if (i == names.size()) return true;
      if (reply.kind != Kind::kInteger) return false;
      present[names.size() - 1 - i] = reply.integer == 1;
      ++num_answered;
      return true;
    });
    // In a cluster, the blocks of a node that is out of reach are only misses.
    if (!status && (num_answered == 0 || !servers_.slots.is_cluster())) return Fail(status.error());
    return present;
  }

  // With no answer, it is as it was.
  bool IsStaleReplica(Deadline deadline) {
    const Result<NodeInfo> info =
        NodeInfo::Ask(servers_, servers_.pool.url().endpoint, "replication", deadline);
    if (info) {
      is_stale_replica_ =
          info->Text("master_link_status") == "down" && !servers_.slots.is_cluster();
    }
    return is_stale_replica_;
  }

  Status Store(std::span<const StoredBlock* const> blocks, Deadline deadline) {
    std::vector<Command> commands;
    std::set<Digest> seen;
    for (const StoredBlock* block : blocks) {
      const milliseconds left = TimeLeft(block->used_at, options_.ttl);
      if (left <= milliseconds(0) || !seen.insert(block->name.id).second) continue;
      commands.push_back(
          SetIfAbsent(BlockKey(block->name), EncodeHeader(*block), block->payload, left.count()));
    }
    const size_t num_sets = commands.size();
    if (num_sets == 0) return {};
    // With every write, because the server may have lost them. Their failure is not the write's.
    if (!owners_key_.empty()) {
      commands.push_back(KeyCommand("SADD", owners_key_, ToHex(blocks.front()->name.owner)));
    }
    if (!options_.numerics_id.empty()) {
      commands.push_back(KeyCommand("SADD", NumericsKey(), options_.numerics_id));
    }
    size_t num_stored = 0;
    const Status status = RunBatch(servers_, commands, deadline, [&](size_t i, const Reply& reply) {
      if (i >= num_sets) return true;
      const bool written = reply.kind == Kind::kString && reply.text == "OK";
      if (!written && reply.kind != Kind::kNil) return false;  // Nil: another replica was first.
      if (written) written_bytes_ += static_cast<int64_t>(commands[i].payload.size());
      ++num_stored;
      return true;
    });
    return num_stored == num_sets ? Status() : status;
  }

  const BlockStoreOptions options_;
  const std::string owners_key_;  // Empty is none.
  Servers servers_;
  OwnerEraser eraser_{servers_};
  Persistence persistence_{servers_};
  QuotaIndex quota_index_{servers_, TimeLeft(WallTime::max(), options_.ttl)};
  LimitEnforcer limit_enforcer_{servers_, quota_index_, options_.ttl};
  KeyScan secret_scan_{SecretPrefix(), KeyScan::Pace::kInSlices};
  std::map<Digest, std::string> listed_;  // By that scan, so far.
  std::atomic<bool> is_stale_replica_ = false;
  std::atomic<int64_t> written_bytes_ = 0;
  std::atomic<int64_t> damaged_entries_ = 0;
};

// Null for a URL with no TLS.
Result<std::shared_ptr<TlsContext>> LoadTls(const Url& url) {
  if (!url.tls) return nullptr;
  return TlsContext::Load(TlsContext::Role::kClient, *url.tls);
}

}  // namespace
}  // namespace remote

Result<std::unique_ptr<BlockStore>> OpenRemoteStore(const RemoteStoreOptions& options) {
  const Result<remote::Url> url = remote::ParseUrl(options.url);
  if (!url) return Fail(url.error());
  Result<std::shared_ptr<TlsContext>> tls = remote::LoadTls(*url);
  if (!tls) return Fail(tls.error());
  return std::make_unique<remote::RemoteStore>(*url, std::move(*tls), options);
}

Status CheckRemoteUrl(std::string_view url) {
  return remote::ParseUrl(url).and_then(remote::LoadTls).map([](const auto&) {});
}

Result<std::string> DescribeRemoteUrl(std::string_view url) {
  return remote::ParseUrl(url).map([](const remote::Url& parsed) { return Describe(parsed); });
}

}  // namespace kvkeep
