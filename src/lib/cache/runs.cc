#include "lib/cache/runs.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvkeep {
namespace {

// In requests.
constexpr double kEvidenceHalfLife = 4096;
constexpr double kMaxFitInterval = 128;

// Waits that go on are observed in turn, so that no step has to visit every run.
constexpr int kObservedPerOpening = 32;

constexpr int32_t kBlocksPerSample = 32;

}  // namespace

void Runs::Advance(int64_t new_blocks, float weight) {
  now_ += new_blocks + 1;
  least_ = kNoId;
  weight_ = weight;
  evidence_ += weight;
  const double unfitted = evidence_ - evidence_at_fit_;
  // Fits are frequent at first, when each observation changes most.
  if (unfitted < std::min(kMaxFitInterval, 1 + evidence_ / 8)) return;
  model_.Fit(static_cast<float>(std::exp2(-unfitted / kEvidenceHalfLife)));
  evidence_at_fit_ = evidence_;
}

uint32_t Runs::Open(const RunTraits& traits, int32_t members, int64_t body_blocks) {
  if (free_.empty()) free_.push_back(static_cast<uint32_t>(runs_.size()));
  const uint32_t run = free_.back();
  free_.pop_back();
  // A run is one observation however long it is, since its blocks are used together or not at all.
  GrowTo(runs_, run) = {.traits = traits,
                        .born = now_,
                        .body_blocks = body_blocks,
                        .block_weight = weight_ / static_cast<float>(members),
                        .observed_until = now_,
                        .waiting = members,
                        .members = members};
  Classify(runs_[run], traits);
  for (int i = 0; i < kObservedPerOpening; ++i) {
    if (++next_to_observe_ >= runs_.size()) next_to_observe_ = 0;
    Observe(runs_[next_to_observe_]);
  }
  return run;
}

void Runs::RemoveMember(uint32_t run) {
  if (--runs_[run].members == 0) free_.push_back(run);
}

void Runs::Abandon(uint32_t run) {
  Run& state = runs_[run];
  if (state.waiting == 0) return;
  Observe(state);
  if (!state.candidates.empty()) queues_[state.queue].Remove(queue_links_, run);
  state.born = now_;
  Classify(state, {.kind = RunKind::kAbandoned});
  state.block_weight = weight_ / static_cast<float>(state.waiting);
  if (!state.candidates.empty()) queues_[state.queue].PushBack(queue_links_, run);
}

void Runs::StartWait(uint32_t run) {
  Observe(runs_[run]);
  ++runs_[run].waiting;
}

void Runs::EndWait(uint32_t run, bool used) {
  Run& state = runs_[run];
  Observe(state);
  --state.waiting;
  if (used) model_.ObserveUse(state.model_class, now_ - state.born, state.block_weight);
}

bool Runs::Thin(uint32_t run) {
  Run& state = runs_[run];
  if (state.thinned == 0 && state.waiting < kBlocksPerSample) return false;
  if (state.thinned++ % kBlocksPerSample == 0) return true;
  if (state.waiting > 1) {
    Observe(state);
    state.block_weight *= static_cast<float>(state.waiting) / static_cast<float>(state.waiting - 1);
  }
  return false;
}

void Runs::AddCandidate(uint32_t run, std::vector<IdList::Link>& links, uint32_t id) {
  Run& state = runs_[run];
  if (state.candidates.empty()) queues_[state.queue].PushBack(queue_links_, run);
  state.candidates.PushBack(links, id);
}

void Runs::RemoveCandidate(uint32_t run, std::vector<IdList::Link>& links, uint32_t id) {
  Run& state = runs_[run];
  state.candidates.Remove(links, id);
  if (!state.candidates.empty()) return;
  queues_[state.queue].Remove(queue_links_, run);
  if (least_ == run) least_ = kNoId;
}

// Worth rises with age until a class's usual time of return, and then falls. So the least is at one
// end of a queue: the old end for chats that are left, and the young end for loops that do not fit.
uint32_t Runs::LeastWorth() {
  if (least_ == kNoId) {
    std::pair<float, int64_t> least(INFINITY, 0);
    for (const IdList& queue : queues_) {
      if (queue.empty()) continue;
      for (const uint32_t run : {queue.front(), queue.back()}) {
        const Run& state = runs_[run];
        const float worth = model_.Worth(state.model_class, now_ - state.born);
        const std::pair rank(worth * state.traits.saving, state.born);
        if (least_ != kNoId && rank >= least) continue;
        least = rank;
        least_ = run;
      }
    }
  }
  return least_ == kNoId ? kNoId : runs_[least_].candidates.front();
}

void Runs::Classify(Run& run, const RunTraits& traits) {
  run.model_class = model_.ClassOf(traits);
  const uint64_t key =
      uint64_t{run.model_class} << 32 | static_cast<uint32_t>(std::ilogb(1 + traits.saving));
  run.queue = queue_of_.try_emplace(key, queues_.size()).first->second;
  GrowTo(queues_, run.queue);
}

// Tells the model of the time that the run's members have waited since it last heard.
void Runs::Observe(Run& run) {
  const int64_t from = std::exchange(run.observed_until, now_);
  if (run.waiting == 0 || from == now_) return;
  model_.ObserveWait(run.model_class, from - run.born, now_ - run.born,
                     run.block_weight * static_cast<float>(run.waiting));
}

}  // namespace kvkeep
