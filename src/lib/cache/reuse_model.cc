#include "lib/cache/reuse_model.h"

#include <algorithm>
#include <bit>

#include "lib/cache/id_list.h"

namespace kvkeep {
namespace {

// A trait counts by the doublings of its value, up to a last step.
constexpr int kTurnSteps = 8;
constexpr int kSizeSteps = 8;
constexpr int kGapSteps = ReuseModel::kBands / 2 + 1;
// Each kind, before and after its first turn.
constexpr int kKindsAndRepeats = 2 * (static_cast<int>(RunKind::kPartedCheckpoint) + 1);

// Priors. Each factor is drawn towards 1 as by this many uses, and the rate in a band of ages
// towards that of the band before as by one.
constexpr float kPriorRate = 0.05F;
constexpr float kPriorUses = 6;
// Far below one use in a band. It keeps decay from ever reaching numbers that are slow to work on.
constexpr float kNegligible = 1e-6F;

int Doublings(int64_t value, int steps) {
  return std::min<int>(std::bit_width(static_cast<uint64_t>(value)), steps - 1);
}

int BandOf(int64_t age) {
  const int shift = Doublings(age + 2, 64) - 2;
  return std::min(2 * shift + static_cast<int>((age + 2) >> shift & 1), ReuseModel::kBands - 1);
}

int64_t BandStart(int band) { return (int64_t{2 + band % 2} << band / 2) - 2; }

float BandWidth(int band) { return static_cast<float>(int64_t{1} << band / 2); }

}  // namespace

ReuseModel::ReuseModel() {
  factors_[kAge].assign(kBands, kPriorRate);
  factors_[kTurns].assign(size_t{kKindsAndRepeats} * kTurnSteps, 1);
  factors_[kSize].assign(size_t{kKindsAndRepeats} * kSizeSteps, 1);
  factors_[kGap].assign(size_t{kKindsAndRepeats} * kGapSteps, 1);
  factors_[kAgeByKind].assign(size_t{kKindsAndRepeats} * kBands, 1);
  factors_[kAgeOverGap].assign(size_t{kKindsAndRepeats} * 2 * kBands, 1);
}

ReuseModel::Class ReuseModel::ClassOf(const RunTraits& traits) {
  const int turns = Doublings(traits.turns, kTurnSteps);
  const int size = Doublings(traits.new_blocks, kSizeSteps);
  const int gap = Doublings(traits.gap, kGapSteps);
  const int kind = static_cast<int>(traits.kind);
  const size_t code = ((kind * kTurnSteps + turns) * kSizeSteps + size) * kGapSteps + gap;
  if (code >= class_of_code_.size()) class_of_code_.resize(code + 1, kNoId);
  if (class_of_code_[code] != kNoId) return class_of_code_[code];

  const int group = 2 * kind + (turns > 0 ? 1 : 0);
  Table& table = tables_.emplace_back();
  table.levels[kTurns] = group * kTurnSteps + turns;
  table.levels[kSize] = group * kSizeSteps + size;
  table.levels[kGap] = group * kGapSteps + gap;
  table.levels[kAgeByKind] = group * kBands;
  table.levels[kAgeOverGap] = (2 * group + 1) * kBands - 2 * gap;
  SetWorth(table);
  return class_of_code_[code] = static_cast<Class>(tables_.size() - 1);
}

void ReuseModel::ObserveWait(Class of, int64_t from_age, int64_t to_age, float weight) {
  for (int band = BandOf(from_age), last = BandOf(to_age); band <= last; ++band) {
    const int64_t end = band == last ? to_age : BandStart(band + 1);
    const int64_t time = end - std::max(from_age, BandStart(band));
    tables_[of].waits[band] += weight * static_cast<float>(time) / BandWidth(band);
  }
}

void ReuseModel::ObserveUse(Class of, int64_t age, float weight) {
  tables_[of].uses[BandOf(age)] += weight;
}

// One round of iterative proportional fitting, which goes on from the last.
void ReuseModel::Fit(float decay) {
  for (int factor = 0; factor < kFactors; ++factor) FitFactor(factor);
  for (Table& table : tables_) {
    SetWorth(table);
    for (ByBand* counts : {&table.uses, &table.waits}) {
      for (float& count : *counts) count = count > kNegligible ? count * decay : 0;
    }
  }
}

float ReuseModel::Worth(Class of, int64_t age) const {
  const int band = BandOf(age);
  const ByBand& worth = tables_[of].worth;
  if (band == kBands - 1) return worth[band];
  const float part = static_cast<float>(age - BandStart(band)) / BandWidth(band);
  return worth[band] + part * (worth[band + 1] - worth[band]);
}

// Uses for each band's width of waiting.
ReuseModel::ByBand ReuseModel::Rates(const Table& table) const {
  const auto row = [&](Factor factor) { return &factors_[factor][table.levels[factor]]; };
  const float at_any_age = *row(kTurns) * *row(kSize) * *row(kGap);
  const float* age = row(kAge);
  const float* by_kind = row(kAgeByKind);
  const float* over_gap = row(kAgeOverGap);
  ByBand rates;
  for (int band = 0; band < kBands; ++band) {
    rates[band] = at_any_age * age[band] * by_kind[band] * over_gap[band];
  }
  return rates;
}

void ReuseModel::FitFactor(int factor) {
  std::vector<float>& levels = factors_[factor];
  std::vector<float> uses(levels.size());
  std::vector<float> expected(levels.size());
  for (const Table& table : tables_) {
    const ByBand rates = Rates(table);
    for (int band = 0; band < kBands; ++band) {
      const int level = table.levels[factor] + band * StepOf(factor);
      uses[level] += table.uses[band];
      expected[level] += table.waits[band] * rates[band];
    }
  }
  // Each level becomes uses over expected uses, drawn towards its prior.
  const float strength = factor == kAge ? 1 : kPriorUses;
  float prior = factor == kAge ? kPriorRate : 1;
  for (size_t level = 0; level < levels.size(); ++level) {
    levels[level] = (uses[level] + strength) / (expected[level] / levels[level] + strength / prior);
    if (factor == kAge) prior = std::max(levels[level], kPriorRate / 1000);
  }
}

// From the oldest band down, each takes in the stretches after it for as long as they raise its
// yield. That finds every band's best horizon in one pass.
void ReuseModel::SetWorth(Table& table) const {
  struct Stretch {
    float uses;  // These three are for a block that reaches the stretch.
    float time;
    float survival;
  };
  const ByBand rates = Rates(table);
  std::array<Stretch, kBands> later{};
  size_t count = 0;
  for (int band = kBands - 1; band >= 0; --band) {
    const float survival = 1 / (1 + rates[band]);
    Stretch best{rates[band] * survival, BandWidth(band) * survival, survival};
    while (count > 0 && later[count - 1].uses * best.time > best.uses * later[count - 1].time) {
      const Stretch& next = later[--count];
      best = {best.uses + best.survival * next.uses, best.time + best.survival * next.time,
              best.survival * next.survival};
    }
    later[count++] = best;
    table.worth[band] = best.uses / best.time;
  }
}

}  // namespace kvkeep
