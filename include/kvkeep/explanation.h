// What the cache has of a prompt, and why it lacks the rest. Plain values.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kvkeep {

// The engine remembers a bounded history of what it computed, by tenant and salt, since its start,
// the tenant's last erasure or the last reset. Every reason is relative to that history.
enum class MissReason {
  kNeverSeen,
  kEvicted,       // Computed before, and lost for lack of room or in a tier that gave nothing back.
  kExpired,       // Computed before, and last used longer ago than `cache_ttl`.
  kDiverged,      // An earlier prompt began in the same way, and went on otherwise.
  kPartialBlock,  // Seen before, but only whole blocks are kept, and never the last token's.
  kCachingOff,
  // Only with recurrent layers, where a hit must end at a checkpoint of their state.
  kNoCheckpoint,       // Computed before, but no checkpoint was taken among these tokens.
  kCheckpointEvicted,  // The attention layers' blocks are there, and the checkpoint is lost.
  // Only in EngineStats. Cached, but computed again for a PromptScorer, which needs their logits.
  kNotScored,
};

// "never_seen", "evicted" and so on.
std::string_view NameOf(MissReason reason);

// A run of prompt tokens that must be computed.
struct Miss {
  MissReason reason = MissReason::kNeverSeen;
  int32_t first_token = 0;
  int32_t tokens = 0;
  // With kDiverged: the first position that differs, which is in the run's first block.
  int32_t diverged_at = 0;

  bool operator==(const Miss&) const = default;
};

struct Explanation {
  int32_t prompt_tokens = 0;
  int32_t cached_tokens = 0;  // The prefix that would hit.
  // The same tokens by the fastest place that has them: "pool", and each tier that is on.
  std::map<std::string, int32_t> tier_tokens;
  // In order, from `cached_tokens` to the end of the prompt. They come from the tokens of earlier
  // prompts, so they are only for whoever may see all prompts of this tenant and salt.
  std::vector<Miss> misses;
};

}  // namespace kvkeep
