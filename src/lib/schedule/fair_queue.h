// The parts of admission that the scheduler and the gate share: the order of the requests that
// wait, and the watermark. They deal in ids and shares, never in blocks. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvkeep/request.h"
#include "lib/base/instant.h"

namespace kvkeep {

struct Ticket {
  RequestId id{};        // Rises with arrival.
  int32_t priority = 0;  // Lower goes first.
  std::string tenant;
  Instant arrived_at;
  int64_t weight = 0;  // What it takes to keep it waiting: tokens, or bytes.
  std::shared_ptr<RequestGroup> group;
  int32_t count = 1;  // The requests that it stands for: one for each of its replies.

  bool is_background() const { return priority > 0; }
};

// By priority, then fairly between tenants, then by age. Fairness is start-time fair queuing: the
// tenant that has been charged the least goes next, and being idle earns it nothing.
class FairQueue {
 public:
  enum class By { kCount, kWeight };

  void Add(const Ticket& ticket);
  void Remove(RequestId id);  // If it is there.

  // Removes the ticket, and charges its tenant `cost`, in any unit that is the same for all.
  void Admit(RequestId id, int64_t cost);

  bool contains(RequestId id) const { return tickets_.contains(id); }
  size_t size() const { return tickets_.size(); }
  int64_t count() const { return count_; }
  int64_t weight() const { return weight_; }

  // Null if the queue is empty.
  const Ticket* Oldest() const;

  // The first `depth` tickets of each tenant that waits at the best priority, the next tenant
  // first.
  std::vector<std::vector<const Ticket*>> HeadsByTenant(size_t depth) const;

  // The one to refuse when the queue is too long: of the worst priority, the newest of the tenant
  // that has most. So no class or tenant can fill the queue against another. It must not be empty.
  RequestId NextToShed(By measure) const;

  struct Share {
    int64_t count = 0;
    RequestId next_to_shed{};
  };
  using Shares = std::map<std::pair<std::string_view, bool>, Share>;  // By tenant and class.
  Shares SharesByClass() const;

 private:
  struct Lane {
    std::set<RequestId> ids;
    int64_t count = 0;
    int64_t weight = 0;
  };
  using Lanes = std::map<std::string, Lane>;  // By tenant.

  int64_t StartOf(const std::string& tenant) const;

  std::map<RequestId, Ticket> tickets_;
  std::map<int32_t, Lanes> lanes_;          // By priority. None is empty.
  std::map<std::string, int64_t> charged_;  // By tenant, the virtual time at which it is paid up.
  int64_t last_start_ = 0;
  int64_t count_ = 0;
  int64_t weight_ = 0;
};

// Says whether background work may start, from the share of KV memory that is held. It closes at
// the watermark and opens again a tenth below it, so that it does not flap.
class Watermark {
 public:
  explicit Watermark(double level) : level_(level) {}

  double level() const { return level_; }
  bool is_open() const { return open_; }

  void Observe(double held_share) { open_ = held_share < (open_ ? level_ : 0.9 * level_); }

 private:
  double level_;
  bool open_ = true;
};

}  // namespace kvkeep
