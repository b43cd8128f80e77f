// What the tiers know about one request.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_set>

#include "lib/base/instant.h"
#include "lib/cache/block.h"
#include "lib/store/owner.h"

namespace kvkeep {

using KeySet = std::unordered_set<BlockKey, DigestHash>;

// An I/O thread fills it in, and then sets `done`.
struct RemoteProbe {
  explicit RemoteProbe(Instant now) : started_at(now) {}

  const Instant started_at;
  Seconds took{0};
  KeySet keys;
  std::atomic<bool> done = false;
};

struct Lookup {
  Instant received_at;
  Digest tenant_name{};
  std::shared_ptr<RemoteProbe> probe;  // Until the look-up is finished; the rest, from then on.

  std::shared_ptr<const Owner> owner;
  // Set if the owner's lease had run out. The request then shares blocks only within this period,
  // and in memory.
  std::optional<int64_t> unconfirmed_period;
  KeySet remote_keys;  // Believed to be in the remote tier.
  // How much longer slow tiers may keep the request waiting, beyond the compute that they save it.
  Seconds patience{0};
  // Where a load last fell short. The request computes past there before it tries again.
  std::optional<int32_t> stuck_at_tokens;
  std::map<int32_t, std::string_view> restored_from;  // The tier, by the index of the block.
  bool swapped_out = false;  // Preempted, and nothing has come back from a tier since.
};

}  // namespace kvkeep
