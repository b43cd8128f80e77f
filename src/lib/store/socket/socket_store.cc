#include "lib/store/socket/socket_store.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <vector>

#include "lib/store/socket/client.h"

namespace kvkeep {
namespace ipc {
namespace {

constexpr std::chrono::seconds kGreetingTime{2};

Status CheckGreeting(const SocketStoreOptions& options, const Greeting& greeting) {
  if (greeting.key_id != options.key_id) {
    return Fail(ErrorCode::kInvalidArgument,
                "it has another cache key: give both the same --cache-key-file");
  }
  if (options.ttl.count() > 0 && (greeting.ttl.count() == 0 || greeting.ttl > options.ttl)) {
    return Fail(ErrorCode::kInvalidArgument,
                "it keeps blocks for longer than our TTL: give both the same --cache-ttl");
  }
  return {};
}

class SocketStore final : public BlockStore {
 public:
  explicit SocketStore(const SocketStoreOptions& options)
      : client_(options.path, kGreetingTime, std::bind_front(CheckGreeting, options)) {}

  Status Open() { return client_.CheckDaemon(); }

  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Deadline deadline) override {
    return client_.Contains(names, Recency::kRenew, deadline);
  }

  Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline deadline) override {
    return client_.Contains(names, Recency::kKeep, deadline);
  }

  bool follows_requests() const override { return true; }

  Status Renew(std::span<const BlockName> names, Deadline deadline) override {
    return client_.Renew(names, deadline);
  }

  Status Read(std::span<const BlockName> names, Deadline deadline,
              const SealedTiers::Found& found) override {
    return client_.Read(names, deadline, found);
  }

  Status Write(std::span<const StoredBlock> blocks, int64_t quota_bytes,
               Deadline deadline) override {
    std::vector<NewBlock> wanted;
    int64_t bytes = 0;
    for (const StoredBlock& block : blocks) {
      bytes += std::ssize(block.payload);
      if (quota_bytes > 0 && bytes > quota_bytes) break;
      wanted.push_back({block.name, block.used_at, std::ssize(block.payload)});
    }
    const auto copy = [&](size_t i, std::span<std::byte> payload) {
      std::ranges::copy(blocks[i].payload, payload.begin());
      written_bytes_ += std::ssize(payload);
      return std::optional(blocks[i].seal);
    };
    const auto outcomes = client_.Write(wanted, quota_bytes, deadline, copy);
    if (!outcomes) return Fail(outcomes.error());
    if (std::ranges::count(*outcomes, StoreOutcome::kOk) == std::ssize(wanted)) return {};
    return Fail(ErrorCode::kUnavailable, "it had no room for some blocks");
  }

  Status Flush() override { return {}; }  // The daemon flushes whenever its queue empties.

  Status Remove(const BlockName& name, Deadline deadline) override {
    return client_.Remove(name, deadline);
  }

  Status EraseOwners(const std::set<OwnerTag>& owners, Deadline deadline) override {
    const std::vector<OwnerTag> tags(owners.begin(), owners.end());
    const auto write = [&](Encoder& out) { out.AddList<OwnerTag>(tags); };
    return client_.Ask(Call::kEraseOwners, deadline, write, [](Decoder&) { return true; })
        .map([](bool) {});
  }

  Result<bool> PersistErasures(Deadline deadline) override {
    return client_.Ask(Call::kErasuresDone, deadline, [](Encoder&) {}, TakeAnswer);
  }

  Status Expire() override { return {}; }  // The daemon's TTL is no longer than ours.

  Result<std::vector<std::string>> OtherNumericsIds(Deadline) override {
    return std::vector<std::string>();
  }

  BlockStoreStats stats() const override { return {.written_bytes = written_bytes_}; }

  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                              Deadline deadline) override {
    return client_.Ask(
        Call::kGetSecrets, deadline, [&](Encoder& out) { out.AddList(names); },
        [&](Decoder& in) {
          std::vector<std::string> records(names.size());
          for (std::string& record : records) record = in.TakeText();
          return records;
        });
  }

  std::map<Digest, std::string> SecretsInMemory() const override { return {}; }

  Result<std::optional<std::map<Digest, std::string>>> ListSecrets(Deadline deadline) override {
    return client_.Ask(
        Call::kListSecrets, deadline, [](Encoder&) {},
        [](Decoder& in) {
          std::map<Digest, std::string> records;
          for (const Digest& name : in.TakeList<Digest>()) records[name] = in.TakeText();
          return std::optional(std::move(records));
        });
  }

  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired,
                          Deadline deadline) override {
    const auto write = [&](Encoder& out) { out.Add(name).AddText(expected).AddText(desired); };
    return client_.Ask(Call::kSwapSecret, deadline, write, TakeAnswer);
  }

 private:
  static bool TakeAnswer(Decoder& in) { return in.TakeFlag(); }

  Client client_;
  std::atomic<int64_t> written_bytes_ = 0;
};

}  // namespace
}  // namespace ipc

Result<std::unique_ptr<BlockStore>> OpenSocketStore(const SocketStoreOptions& options) {
  auto store = std::make_unique<ipc::SocketStore>(options);
  if (Status opened = store->Open(); !opened) return Fail(opened.error());
  return store;
}

}  // namespace kvkeep
