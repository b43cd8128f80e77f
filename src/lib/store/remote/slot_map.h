// What is known of which node has which key. Until a server says that it is part of a cluster,
// every key is on the URL's node. Thread-safe.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/store/remote/protocol.h"
#include "lib/store/remote/url.h"

namespace kvkeep::remote {

inline constexpr int kNumSlots = 16384;

// For keys without a {hash tag}, as all of ours are.
int SlotOf(std::string_view key);

struct Redirect {
  bool moved = false;  // For good (MOVED), and not just for this command (ASK).
  int slot = 0;
  Endpoint node;
};

// Empty unless `reply` is a well-formed redirect.
std::optional<Redirect> ParseRedirect(const Reply& reply, const Endpoint& sender);

class SlotMap {
 public:
  explicit SlotMap(Endpoint seed) : seed_(std::move(seed)) {}

  Endpoint NodeOf(std::string_view key) const;
  std::set<Endpoint> Primaries() const;
  bool is_known() const;
  bool is_cluster() const;

  // Takes in a reply to CLUSTER SLOTS. False if it tells nothing.
  bool Learn(const Reply& reply, const Endpoint& sender);
  void Learn(const Redirect& moved);

  // A node that stalled is left alone for a while, so that calls do not all wait for it.
  void MarkStalled(const Endpoint& node);
  bool IsStalled(const Endpoint& node) const;

 private:
  using Owners = std::vector<std::shared_ptr<const Endpoint>>;

  const Endpoint seed_;
  mutable std::mutex mutex_;
  bool known_ = false;
  Owners owners_;  // [kNumSlots], null where unknown; empty if there is no cluster.
  std::map<Endpoint, std::chrono::steady_clock::time_point> stalled_until_;
};

}  // namespace kvkeep::remote
