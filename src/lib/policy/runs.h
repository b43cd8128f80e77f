// Runs: blocks that were used together, and are likely to share one fate. A run knows how many of
// its blocks still wait for a use, cached or evicted, and teaches a ReuseModel what becomes of
// them.
#pragma once

#include <cstdint>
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
  int64_t now() const { return now_; }
  double age(uint32_t run) const { return static_cast<double>(now_ - runs_[run].born); }

  // The time in which its prospects can change much.
  double Slack(uint32_t run) const { return Slack(runs_[run]); }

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

}  // namespace kvkeep
