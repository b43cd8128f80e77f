// Compares an index that is built from KV events alone with what the cache holds. It finds the
// latter afresh each time, in the pools and the fake disk, by the look-up that a request would use.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lib/manager/kv_manager.h"
#include "simulator/simulation.h"
#include "support/router_index.h"

namespace kvkeep {

class EventCheck {
 public:
  // `disk` may be null.
  EventCheck(const ModelInfo& info, std::set<std::string> tenants, const FakeStorage* disk,
             Coverage& coverage);

  KvEventSink& sink() { return index_; }

  // Every path that any request has must be shown, or its blocks count as wrongly announced.
  void Learn(const std::string& tenant, const std::string& salt, std::span<const Token> path);

  // Between two engines. If the disk may have lost tokens, it may from then on have blocks that are
  // not announced. All that is announced must still be right.
  void Restart(bool may_lose_tokens);

  // Right after the engine's step at `now`, before any I/O.
  void Check(const KvManager& manager, Instant now);

 private:
  struct Scope {
    std::set<std::vector<Token>> paths;  // Of whole blocks. None is the start of another.
    // These follow from the paths and the tenant's secret.
    std::shared_ptr<const Owner> owner;
    std::map<std::vector<Token>, Sequence> sequences;
    std::map<BlockKey, Digest> disk_ids;
  };

  std::set<KvMedium> MediaOf(const BlockKey& key, Scope& scope, const KvManager& manager) const;
  void CheckPath(const Sequence& sequence, Scope& scope, const KvManager& manager,
                 std::set<uint64_t>& expected);

  const Digest model_key_;
  const FakeStorage* disk_;
  Coverage& coverage_;
  NoBlockMemory no_memory_;
  KvCache scratch_;  // For sequences that never get a block.
  RouterIndex index_;
  std::map<std::pair<std::string, std::string>, Scope> scopes_;  // By tenant and salt.
  bool is_complete_ = true;
  bool has_restarted_ = false;  // Since the last check.
};

}  // namespace kvkeep
