#include "lib/store/disk/disk_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/memory/buffer.h"
#include "lib/store/disk/folder.h"
#include "lib/store/disk/volume.h"
#include "lib/store/fetch_slots.h"
#include "lib/store/task_queue.h"

namespace kvkeep {
namespace disk {
namespace {

static_assert(kBlockAlignmentBytes == kPageBytes);

// A read is cut into groups of about this size, each ending with the block that reaches it.
constexpr int64_t kGroupBytes = int64_t{4} << 20;

// A reader waits no longer for a slot. A disk that is slower than this leaves the cores idle
// anyway, and reads that hang must hold up no other.
constexpr std::chrono::milliseconds kMaxSlotWait{2};

// Keeps read buffers, one for each concurrent reader, as new ones would have to be faulted in. They
// are all made at once, so that memory does not rise whenever more reads first overlap.
class BufferPool {
 public:
  void Reserve(int64_t size_bytes) {
    std::call_once(reserved_, [&] {
      for (int i = 0; i < kReaderThreads; ++i) {
        kernels::Buffer spare(kGroupBytes);
        std::ranges::fill(spare.bytes().first(std::min(size_bytes, kGroupBytes)), std::byte{0});
        Return(std::move(spare));
      }
    });
  }

  kernels::Buffer Take(int64_t size_bytes) {
    Reserve(size_bytes);
    kernels::Buffer buffer;
    if (const std::scoped_lock lock(mutex_); !idle_.empty()) {
      buffer = std::move(idle_.back());
      idle_.pop_back();
    }
    if (std::ssize(buffer.bytes()) >= size_bytes) return buffer;
    // Whole huge pages: direct reads into small ones run at a third of the speed.
    return kernels::Buffer((size_bytes + kGroupBytes - 1) / kGroupBytes * kGroupBytes);
  }

  void Return(kernels::Buffer buffer) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(buffer));
  }

 private:
  std::once_flag reserved_;
  std::mutex mutex_;
  std::vector<kernels::Buffer> idle_;
};

int64_t BytesOf(Catalog::Block block) { return block->record.pages() * kPageBytes; }

// Pinned blocks, to be read together.
struct Group {
  std::vector<Catalog::Block> blocks;
  std::vector<size_t> positions;  // Among the names asked for.
  std::vector<std::byte*> memories;
};

// Look-ups and reads use only the catalog and the data files, so they never wait for the writer.
class DiskStore final : public BlockStore {
 public:
  using Found = std::function<void(size_t, const StoredBlock&)>;

  explicit DiskStore(const DiskStoreOptions& options) : volume_(options) {}

  // With blocks from an earlier run, the first read is likely to come soon and be waited for.
  Status Open() {
    return volume_.EnsureRecovered().map([&] {
      if (volume_.stats().bytes >= kGroupBytes) buffers_.Reserve(kGroupBytes / 2);
    });
  }

  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Deadline) override {
    return volume_.catalog().Touch(names);
  }

  Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline) override {
    return volume_.catalog().Peek(names);
  }

  Status Read(std::span<const BlockName> names, Deadline, const Found& found) override {
    for (size_t next = 0; next < names.size();) {
      // Before any pin, which the writer may be waiting for.
      FetchSlots::Slot slot = fetch_slots_.Acquire(std::chrono::steady_clock::now() + kMaxSlotWait);
      Group group;
      int64_t bytes = 0;
      for (; next < names.size() && bytes < kGroupBytes; ++next) {
        const Catalog::Block block = volume_.catalog().Pin(names[next]);
        if (block == nullptr) continue;
        group.blocks.push_back(block);
        group.positions.push_back(next);
        bytes += BytesOf(block);
      }
      if (group.blocks.empty()) break;
      kernels::Buffer buffer = buffers_.Take(bytes);
      for (std::byte* memory = buffer.bytes().data(); const Catalog::Block block : group.blocks) {
        group.memories.push_back(std::exchange(memory, memory + BytesOf(block)));
      }
      Status read = ReadGroup(group, [&](size_t i, const StoredBlock& block) {
        slot.reset();
        found(i, block);
      });
      buffers_.Return(std::move(buffer));
      if (!read) return read;
    }
    return {};
  }

  Status ReadInto(std::span<const BlockName> names, Deadline,
                  const std::function<std::span<std::byte>(size_t, size_t)>& place,
                  const Found& found) override {
    // Nothing is pinned while `place` waits, since it may wait for the writer, and that for a pin.
    Catalog& catalog = volume_.catalog();
    std::vector<std::span<std::byte>> memories(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      const Catalog::Block block = catalog.Pin(names[i]);
      if (block == nullptr) continue;
      const int64_t bytes = BytesOf(block);
      catalog.Unpin({&block, 1});
      memories[i] = place(i, bytes);
    }
    Group group;
    for (size_t i = 0; i < names.size(); ++i) {
      const Catalog::Block block = memories[i].empty() ? nullptr : catalog.Pin(names[i]);
      if (block == nullptr) continue;
      if (BytesOf(block) != std::ssize(memories[i])) {
        catalog.Unpin({&block, 1});  // It has been replaced meanwhile.
        continue;
      }
      group.blocks.push_back(block);
      group.positions.push_back(i);
      group.memories.push_back(memories[i].data());
    }
    return ReadGroup(group, found);
  }

  Status Write(std::span<const StoredBlock> blocks, int64_t quota_bytes, Deadline) override {
    return Locked(&Volume::Write, blocks, quota_bytes);
  }

  Status Flush() override {
    const std::scoped_lock lock(writer_mutex_);
    return volume_.Flush();
  }

  Status Remove(const BlockName& name, Deadline) override { return Locked(&Volume::Remove, name); }

  Status EraseOwners(const std::set<OwnerTag>& owners, Deadline) override {
    return Locked(&Volume::EraseOwners, owners);
  }

  Result<std::set<OwnerTag>> ListOwners(Deadline) override { return volume_.catalog().Owners(); }

  Result<bool> EnforceLimits(const std::map<OwnerTag, int64_t>& quota_bytes, Deadline) override {
    return Locked(&Volume::EnforceQuotas, quota_bytes).map([] { return true; });
  }

  Status Expire() override { return Locked(&Volume::Expire); }

  Result<std::vector<std::string>> OtherNumericsIds(Deadline) override {
    std::vector<std::string> ids = volume_.catalog().NumericsIds();
    std::erase(ids, volume_.store_options().numerics_id);
    return ids;
  }

  BlockStoreStats stats() const override { return volume_.stats(); }

  void EvictBy(const std::shared_ptr<TierPolicy>& policy) override {
    volume_.catalog().EvictBy(policy);
  }

  void SetKeys(std::span<const BlockName> names, std::span<const Digest> keys) override {
    volume_.catalog().SetKeys(names, keys);
  }

  void Watch(const BlockWatcher& watcher) override { volume_.catalog().Watch(watcher); }

  Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names, Deadline) override {
    std::vector<std::string> records;
    records.reserve(names.size());
    for (const Digest& name : names) records.push_back(volume_.secrets().Get(name));
    return records;
  }

  std::map<Digest, std::string> SecretsInMemory() const override { return volume_.secrets().All(); }

  Result<bool> SwapSecret(const Digest& name, std::string_view expected, std::string_view desired,
                          Deadline) override {
    return Locked(&Volume::SwapSecret, name, expected, desired);
  }

 private:
  // Every change goes through here, and so finds a folder that someone has disturbed recovered.
  template <typename Method, typename... Arguments>
  std::invoke_result_t<Method, Volume&, const Arguments&...> Locked(Method method,
                                                                    const Arguments&... arguments) {
    const std::scoped_lock lock(writer_mutex_);
    return volume_.EnsureRecovered().and_then([&] { return (volume_.*method)(arguments...); });
  }

  // Unpins before it calls `found`, which may therefore take its time, or call Remove.
  Status ReadGroup(const Group& group, const Found& found) {
    std::vector<StoredBlock> blocks;
    std::vector<Payload> payloads;
    for (size_t i = 0; i < group.blocks.size(); ++i) {
      const BlockRecord& record = group.blocks[i]->record;
      const size_t bytes = BytesOf(group.blocks[i]);
      blocks.push_back({record.name, record.used_at, record.seal, {group.memories[i], bytes}});
      payloads.push_back({record.extents, group.memories[i]});
    }
    std::vector<bool> read(payloads.size(), true);
    if (!volume_.folder().Read(payloads)) {
      // One at a time, so that a bad sector costs only its own block.
      for (size_t i = 0; i < read.size(); ++i) read[i] = volume_.folder().Read({&payloads[i], 1});
    }
    volume_.catalog().Unpin(group.blocks);
    Status status;
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (read[i]) {
        found(group.positions[i], blocks[i]);
      } else if (status) {
        status = Locked(&Volume::RemoveUnreadable, blocks[i].name);
      }
    }
    return status;
  }

  std::mutex writer_mutex_;
  Volume volume_;
  BufferPool buffers_;
  FetchSlots fetch_slots_{kReaderThreads - 1};  // For Read. Callers of ReadInto have their own.
};

}  // namespace
}  // namespace disk

Result<std::unique_ptr<BlockStore>> OpenDiskStore(const DiskStoreOptions& options) {
  if (options.directory.empty() || options.capacity_bytes <= 0) {
    return Fail(ErrorCode::kInvalidArgument, "a disk cache needs a folder and a positive size");
  }
  if (options.store.numerics_id.size() > disk::kMaxNumericsIdBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("a numerics id has at most {} characters", disk::kMaxNumericsIdBytes));
  }
  auto store = std::make_unique<disk::DiskStore>(options);
  if (Status opened = store->Open(); !opened) return Fail(opened.error());
  return store;
}

}  // namespace kvkeep
