// Runs: blocks that were used together, and are likely to share one fate. A run knows how many of
// its blocks still wait for a use, cached or evicted, and teaches a ReuseModel what becomes of
// them.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "lib/base/instant.h"
#include "lib/policy/reuse_model.h"

namespace kvkeep {

class Runs {
 public:
  ReuseModel& model() { return model_; }
  const ReuseModel& model() const { return model_; }

  // The clock also moves by a microsecond for each call, so requests never share a time.
  void Advance(Instant now);

  // Nothing is learned from a run before its wait starts. Ids are dense, and are used again.
  uint32_t Open(const RunTraits& traits);
  void Close(uint32_t run);

  // The run's age starts again. Its blocks are one observation however many they are, since they
  // are used together or not at all.
  void StartWait(uint32_t run, const RunTraits& traits, int32_t blocks);
  // Of some of the waiting blocks, or of all if `blocks` is more.
  void EndWait(uint32_t run, int32_t blocks, bool used);
  // One waiting block now stands for them all.
  void KeepSample(uint32_t run);

  const RunTraits& traits(uint32_t run) const { return runs_[run].traits; }
  bool is_waiting(uint32_t run) const { return runs_[run].waiting > 0; }
  double age(uint32_t run) const { return static_cast<double>(now_ - runs_[run].born); }

  // The traits of what takes the run up now.
  RunTraits NextTurn(uint32_t run) const;

  // As in ReuseModel, for a run whose wait has started. Worth may be an eighth of its age old.
  float Worth(uint32_t run);
  float Profit(uint32_t run, float rent) const;

 private:
  struct Run {
    int64_t born = 0;
    int64_t observed_until = 0;
    int64_t worth_until = 0;
    float worth = 0;
    int32_t waiting = 0;
    float block_weight = 0;
    RunTraits traits;
    ReuseModel::Features features;
  };

  void Observe(Run& run, int32_t used);
  double Slack(const Run& run) const;

  ReuseModel model_;
  std::vector<Run> runs_;
  std::vector<uint32_t> free_;
  size_t next_to_observe_ = 0;
  int64_t now_ = 0;
  Instant latest_ = Instant::max();
};

// The runs that have blocks to evict in one tier. To rank them all would take too long, so each
// search looks at the lowest of the last, at those that have changed, and at the next few in turn.
class RunQueue {
 public:
  struct Ranked {
    float rank = 0;
    uint32_t run = 0;
  };

  bool empty() const { return runs_.empty(); }

  void Insert(uint32_t run);
  void Remove(uint32_t run);
  // Its rank may have fallen.
  void Nominate(uint32_t run);

  // The lowest that it finds, lowest first. Not empty unless the queue is.
  const std::vector<Ranked>& Search(const std::function<float(uint32_t run)>& rank_of);

 private:
  struct Slot {
    uint32_t index = UINT32_MAX;  // In runs_.
    bool listed = false;
  };

  void List(uint32_t run);

  std::vector<uint32_t> runs_;
  std::vector<Slot> slots_;  // [run]
  std::vector<Ranked> shortlist_;
  size_t hand_ = 0;
};

}  // namespace kvkeep
