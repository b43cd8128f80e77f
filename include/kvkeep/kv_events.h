// What an engine tells a router of its cache: which prefixes can hit, and where their blocks are.
// Plain values, and the interface that receives them.
//
// A block here stands for all layer groups' blocks of its tokens. It is stored only while a hit can
// pass through it, so its parent is always stored before it, and never removed in an earlier batch.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

// A request with a `cache_salt` is in events only if that begins with this.
inline constexpr std::string_view kKvEventsSaltPrefix = "kv-events:";

enum class KvMedium : uint8_t { kPool, kRam, kDisk };

struct KvEvent {
  enum class Kind : uint8_t { kStored, kRemoved };

  Kind kind = Kind::kStored;
  KvMedium medium = KvMedium::kPool;
  // Each names a block and all before it, in every medium. The tenant's secret salts them.
  std::vector<uint64_t> block_hashes;
  // Stored blocks follow one another. The first has no parent if it begins a prompt.
  std::optional<uint64_t> parent_hash;
  std::vector<Token> tokens;  // Of stored blocks, equally many for each.
};

// The changes of one step, in order.
struct KvEventBatch {
  std::vector<KvEvent> events;
  bool erases = false;  // Tokens of earlier batches must now be forgotten, wherever they are kept.
  bool resets = false;  // By Engine::ResetPrefixCache.
};

// It is called on the engine's thread, from Engine::Create to the engine's end, so it must not
// block.
class KvEventSink {
 public:
  virtual ~KvEventSink() = default;

  // Those that have opted in: events hold their prompts' tokens. It is asked at every step, and a
  // change is seen by a new pointer. The blocks of a tenant that leaves are removed.
  virtual std::shared_ptr<const std::set<std::string>> tenants() = 0;

  virtual void Publish(KvEventBatch batch) = 0;
};

}  // namespace kvkeep
