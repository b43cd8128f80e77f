// How much more memory a job will need: for the tokens that it has, and for those that it is likely
// to generate. `max_tokens` only caps that guess, which is learnt from replies that have ended.
#pragma once

#include <cstdint>

#include "lib/manager/kv_manager.h"
#include "lib/schedule/job.h"

namespace kvkeep {

struct Demand {
  int64_t known_bytes = 0;
  int64_t expected_bytes = 0;  // Those, and its growth.
};

class DemandModel {
 public:
  // Borrows the manager.
  DemandModel(const KvManager& manager, int32_t step_tokens);

  // The job's reply is complete.
  void Learn(const Job& job);

  // Of a running job, beyond what it holds.
  Demand ToFinish(const Job& job) const;

  // Of a waiting job. Blocks of its prefix that a running job holds cost nothing.
  Demand ToStart(const Job& job) const;

  // Roughly what a running job holds and will need. Its holders divide a shared block equally.
  int64_t Share(const Job& job) const;

  int32_t ExpectedGrowth(const Job& job) const;

 private:
  int64_t OwnBytes(const Sequence& sequence) const;
  int64_t Headroom(const Job& job) const;
  Demand From(const Job& job, int32_t held_blocks, int64_t adjustment_bytes) const;

  const Layout& layout_;
  const BlockPool& pool_;
  const int32_t step_tokens_;
  const int32_t max_growth_tokens_;
  double reply_tokens_ = 128;  // A moving average.
};

}  // namespace kvkeep
