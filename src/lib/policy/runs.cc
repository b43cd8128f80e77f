#include "lib/policy/runs.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "lib/base/id_list.h"
namespace kvkeep {
namespace {

// Waits that go on are observed in turn, so that no step has to visit every run.
// Among many runs, each waits long, and can do with fewer visits.
constexpr size_t kFewRuns = 65536;
constexpr int kObservedAmongFew = 32;
constexpr int kObservedAmongMany = 4;

}  // namespace

void Runs::Advance(Instant now) {
  const auto elapsed = now > latest_ ? now - latest_ : Instant::duration(0);
  now_ += std::chrono::duration_cast<std::chrono::microseconds>(elapsed).count() + 1;
  // Callers' times may cross by a little. A long step back, as where two traces are joined, is a
  // new start.
  if (now > latest_ || now + std::chrono::minutes(1) < latest_) latest_ = now;
}

uint32_t Runs::Open(const RunTraits& traits) {
  if (free_.empty()) free_.push_back(static_cast<uint32_t>(runs_.size()));
  const uint32_t run = free_.back();
  free_.pop_back();
  GrowTo(runs_, run) = {.born = now_, .traits = traits};
  return run;
}

void Runs::Close(uint32_t run) {
  EndWait(run, INT32_MAX, /*used=*/false);
  free_.push_back(run);
}

void Runs::StartWait(uint32_t run, const RunTraits& traits, int32_t blocks) {
  const bool typical = !is_waiting(run) && traits.kind != RunKind::kShared;
  EndWait(run, INT32_MAX, /*used=*/false);
  runs_[run] = {.born = now_,
                .observed_until = now_,
                .waiting = blocks,
                .block_weight = 1 / static_cast<float>(blocks),
                .traits = traits,
                .features = model_.Describe(traits, typical)};
  for (int left = runs_.size() <= kFewRuns ? kObservedAmongFew : kObservedAmongMany; left > 0;
       --left) {
    if (++next_to_observe_ >= runs_.size()) next_to_observe_ = 0;
    Run& other = runs_[next_to_observe_];
    if (static_cast<double>(now_ - other.observed_until) > Slack(other) / 8) Observe(other, 0);
  }
}

void Runs::EndWait(uint32_t run, int32_t blocks, bool used) {
  Run& state = runs_[run];
  blocks = std::min(blocks, state.waiting);
  Observe(state, used ? blocks : 0);
  state.waiting -= blocks;
}

void Runs::KeepSample(uint32_t run) {
  Run& state = runs_[run];
  state.block_weight *= static_cast<float>(state.waiting);
  state.waiting = std::min(state.waiting, 1);
}

RunTraits Runs::NextTurn(uint32_t run) const {
  const RunTraits& past = traits(run);
  const auto gap = static_cast<float>(std::max(age(run), 1.0));
  return {.turns = std::min(past.turns, INT32_MAX - 1) + 1,
          .gap = gap,
          .mean_gap = past.mean_gap > 0 ? past.mean_gap * std::cbrt(gap / past.mean_gap) : gap};
}

float Runs::Worth(uint32_t run) {
  Run& state = runs_[run];
  if (now_ >= state.worth_until) {
    state.worth = model_.Worth(state.features, age(run));
    state.worth_until = now_ + 1 + static_cast<int64_t>(Slack(state) / 8);
  }
  return state.worth;
}

float Runs::Profit(uint32_t run, float rent) const {
  return model_.Profit(runs_[run].features, age(run), rent);
}

// Tells the model of the time that the run has waited since it last heard.
void Runs::Observe(Run& run, int32_t used) {
  if (run.waiting == 0 || model_.pace() == 0) return;
  const int64_t from = std::exchange(run.observed_until, now_);
  if (from == now_ && used == 0) return;
  model_.Observe(run.features, static_cast<double>(from - run.born),
                 static_cast<double>(now_ - run.born),
                 run.block_weight * static_cast<float>(run.waiting),
                 run.block_weight * static_cast<float>(used));
}

double Runs::Slack(const Run& run) const {
  return static_cast<double>(now_ - run.born) + model_.pace() / 8 + 1;
}

}  // namespace kvkeep
