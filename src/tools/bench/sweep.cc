#include "tools/bench/sweep.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kvkeep::bench {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kMaxGrowth = 1024;   // Of a search, over its first value.
constexpr double kResolution = 1.26;  // Two halvings leave at most 1.25 between neighbours.

bool HasTooManyFailures(const Summary& summary) {
  return 20 * summary.failed > summary.failed + summary.succeeded;
}

bool CanRun(const Settings& settings, double value) {
  Settings one_step = settings;
  one_step.sweep_values = {value};
  return Check(one_step).has_value();
}

// Halfway across the cliff, unless that is known or the gap is narrow enough.
std::optional<double> Narrow(const Run& run, const Cliff& cliff) {
  double middle = (cliff.before + cliff.after) / 2;
  if (run.sweep != SweepKind::kRate) middle = std::floor(middle);
  const bool is_measured = std::ranges::any_of(
      run.steps, [&](const Step& step) { return SweptValue(run.sweep, step.load) == middle; });
  if (is_measured || cliff.after <= cliff.before * kResolution) return std::nullopt;
  return middle;
}

}  // namespace

const Percentiles& WatchedTtft(const Run& run, const Step& step) {
  const Latencies& ttft = step.summary.ttft_ms;
  return run.workload.kind == WorkloadKind::kUnique ? ttft.cold : ttft.warm;
}

std::optional<Cliff> FindCliff(const Run& run) {
  std::vector<double> values;
  std::vector<double> p95s;
  for (const Step& step : run.steps) {
    const auto p95 = HasTooManyFailures(step.summary) ? kInfinity : WatchedTtft(run, step).p95;
    if (!p95) continue;
    values.push_back(SweptValue(run.sweep, step.load));
    p95s.push_back(*p95);
  }
  for (size_t i = 1; i < p95s.size(); ++i) {
    // The best on each side, so that one noisy step neither makes a cliff nor hides one.
    const double best_before = *std::min_element(p95s.begin(), p95s.begin() + i);
    const double best_after = *std::min_element(p95s.begin() + i, p95s.end());
    if (best_before < kInfinity &&
        best_after >= std::max(best_before * kCliffFactor, best_before + kMinCliffRiseMs)) {
      return Cliff{values[i - 1], values[i]};
    }
  }
  return std::nullopt;
}

std::optional<double> NextSweepValue(const Settings& settings, const Run& run) {
  if (settings.sweep == SweepKind::kNone) return std::nullopt;
  if (!settings.sweep_values.empty()) {
    if (run.steps.size() == settings.sweep_values.size()) return std::nullopt;
    return settings.sweep_values[run.steps.size()];
  }
  const double first = SweptValue(run.sweep, run.steps.front().load);
  const double last = SweptValue(run.sweep, run.steps.back().load);
  const bool can_double = WatchedTtft(run, run.steps.back()).count > 0 &&
                          2 * last <= first * kMaxGrowth && CanRun(settings, 2 * last);
  const std::optional<Cliff> cliff = FindCliff(run);
  if (can_double && (!cliff || cliff->after == last)) return 2 * last;
  return cliff ? Narrow(run, *cliff) : std::nullopt;
}

}  // namespace kvkeep::bench
