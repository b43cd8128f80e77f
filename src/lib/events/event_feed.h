// Turns what happens to the pool, RAM and the disk into KV events. It watches the blocks come and
// go by itself, and learns their tokens from the sequences that it is shown. Borrows all that it is
// given. For the manager's owner.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvkeep/kv_events.h"
#include "lib/cache/sequence.h"
#include "lib/events/disk_events.h"
#include "lib/events/prefix_tree.h"

namespace kvkeep {

class EventFeed {
 public:
  struct Sources {
    KvCache& cache;
    BlockPool* ram = nullptr;
    StoreTier* disk = nullptr;
    Keyring& keyring;
  };

  // Reads the tokens that the disk has of the sink's tenants.
  EventFeed(KvEventSink& sink, const Sources& sources, const Digest& model_key);
  EventFeed(const EventFeed&) = delete;
  EventFeed& operator=(const EventFeed&) = delete;
  // After the last block has been written: writes the tokens that the disk lacks.
  ~EventFeed();

  // A request's life. Unless it has opted in, its tokens are never looked at. Follow is due after
  // Begin, and before each commit.
  void Begin(uint64_t id, const std::shared_ptr<const Owner>& owner, std::string_view cache_salt);
  void Fork(uint64_t parent_id, uint64_t id);
  void Follow(uint64_t id, std::span<const Sequence> branches);
  void End(uint64_t id);

  // The owner is erased.
  void Forget(const Owner& owner);
  void NoteReset() { batch_.resets = true; }

  // Gives the sink what has changed since the last call, if anything.
  void Flush(Instant now);

 private:
  struct OptedOwner {
    std::shared_ptr<const Owner> owner;
    bool hidden = false;  // While its secret's lease has run out, none of its blocks can hit.
  };

  struct Followed {
    std::shared_ptr<const Owner> owner;
    // Each branch's last node, so that a block that is loaded, or a checkpoint, finds its own.
    std::vector<PrefixNode*> pinned;
  };

  void ReadTenants();
  PrefixNode* AddNodes(const Sequence& sequence, const OptedOwner& opted);
  void Locate(PrefixNode& node);

  KvEventSink& sink_;
  Keyring& keyring_;
  std::vector<std::pair<KvMedium, BlockPool*>> pools_;
  PrefixTree tree_;
  std::optional<DiskEvents> disk_;
  std::shared_ptr<const std::set<std::string>> tenants_;
  std::set<Digest> tenant_names_;
  std::map<uint32_t, OptedOwner> owners_;  // By owner id: those that may have nodes.
  std::unordered_map<uint64_t, Followed> followed_;
  KvEventBatch batch_;
  Instant next_save_;
};

}  // namespace kvkeep
