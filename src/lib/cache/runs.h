// Runs: blocks that were released together, and are likely to share one fate. A run knows how many
// of its blocks still wait for a use, cached or evicted, and teaches a ReuseModel what becomes of
// them. Time counts the blocks that have entered the cache for the first time.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "lib/cache/id_list.h"
#include "lib/cache/reuse_model.h"

namespace kvkeep {

class Runs {
 public:
  struct Run {
    RunTraits traits;
    int64_t born = 0;  // No two requests share a time.
    int64_t body_blocks = 0;

    ReuseModel::Class model_class = 0;
    uint32_t queue = 0;
    float block_weight = 0;
    int64_t observed_until = 0;
    int32_t waiting = 0;
    int32_t members = 0;  // Its id is free when it has none.
    int32_t thinned = 0;  // Calls of Thin since the first that kept a member.
    IdList candidates;    // Last block first.
  };

  const Run& operator[](uint32_t run) const { return runs_[run]; }
  int64_t now() const { return now_; }

  // Comes before a release's runs are opened. `weight` is the evidence that it is, from 0 to 1.
  void Advance(int64_t new_blocks, float weight);

  // Its members all wait.
  uint32_t Open(const RunTraits& traits, int32_t members, int64_t body_blocks);
  void RemoveMember(uint32_t run);

  // Those of its members that still wait begin again, as abandoned.
  void Abandon(uint32_t run);

  // Of one member.
  void StartWait(uint32_t run);
  void EndWait(uint32_t run, bool used);

  // Whether a waiting member that is about to be forgotten should stay, as one of a sample of a
  // long run. If not, the caller ends its wait, and a sample that there is carries its weight.
  bool Thin(uint32_t run);

  // A candidate's id is the caller's, and so are the links.
  void AddCandidate(uint32_t run, std::vector<IdList::Link>& links, uint32_t id);
  void RemoveCandidate(uint32_t run, std::vector<IdList::Link>& links, uint32_t id);

  // The first candidate of the run that is worth least, or kNoId.
  uint32_t LeastWorth();

 private:
  void Classify(Run& run, const RunTraits& traits);
  void Observe(Run& run);

  ReuseModel model_;
  std::vector<Run> runs_;
  std::vector<uint32_t> free_;
  // For each class and doubling of `saving`, its runs that have candidates, oldest first.
  std::vector<IdList> queues_;
  std::unordered_map<uint64_t, uint32_t> queue_of_;
  std::vector<IdList::Link> queue_links_;
  uint32_t least_ = kNoId;  // Holds until time moves, or the run has no candidates.
  size_t next_to_observe_ = 0;
  int64_t now_ = 0;
  float weight_ = 1;  // Of the latest release.
  double evidence_ = 0;
  double evidence_at_fit_ = 0;
};

}  // namespace kvkeep
