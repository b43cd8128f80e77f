#include "tools/bench/run.h"

#include <algorithm>

namespace kvkeep::bench {
namespace {

using Samples = std::vector<const Sample*>;
using Count = std::optional<int64_t> Usage::*;

struct ByWarmth {
  std::vector<double> cold;
  std::vector<double> warm;

  std::vector<double>& of(const Sample& sample) { return sample.is_warm ? warm : cold; }

  Latencies Summarize() const {
    std::vector<double> all = cold;
    all.insert(all.end(), warm.begin(), warm.end());
    return {PercentilesOf(cold), PercentilesOf(warm), PercentilesOf(std::move(all))};
  }
};

// Absent unless every request has the count: a part of the total would pass for the whole.
std::optional<int64_t> Total(const Samples& samples, Count count) {
  if (samples.empty()) return std::nullopt;
  int64_t total = 0;
  for (const Sample* sample : samples) {
    if (!(sample->usage.*count)) return std::nullopt;
    total += *(sample->usage.*count);
  }
  return total;
}

// Some versions of vLLM leave out a count of zero. So where any request has one, the rest missed.
std::optional<int64_t> TotalCached(const Samples& samples) {
  std::optional<int64_t> total;
  for (const Sample* sample : samples) {
    if (sample->usage.cached_tokens) total = total.value_or(0) + *sample->usage.cached_tokens;
  }
  return total;
}

// Absent unless both are known, and the whole is above zero.
std::optional<double> Ratio(std::optional<double> part, std::optional<double> whole) {
  if (!part || whole.value_or(0) <= 0) return std::nullopt;
  return *part / *whole;
}

}  // namespace

Percentiles PercentilesOf(std::vector<double> values) {
  if (values.empty()) return {};
  std::ranges::sort(values);
  const auto at = [&](size_t percent) { return values[(values.size() * percent + 99) / 100 - 1]; };
  return {std::ssize(values), at(50), at(95), at(99)};
}

Status CheckSucceeded(const Run& run) {
  if (run.was_interrupted) return Fail(ErrorCode::kUnavailable, "interrupted");
  const auto has_success = [](const Step& step) { return step.summary.succeeded > 0; };
  if (std::ranges::any_of(run.steps, has_success)) return {};
  return Fail(ErrorCode::kUnavailable, "every request failed");
}

Summary Summarize(std::span<const Sample> samples, double duration_s) {
  Samples succeeded;
  Samples warm;
  ByWarmth ttfts;
  ByWarmth gaps;
  for (const Sample& sample : samples) {
    if (sample.failure) continue;
    succeeded.push_back(&sample);
    if (sample.is_warm) warm.push_back(&sample);
    ttfts.of(sample).push_back(sample.ttft_ms.value());
    std::ranges::copy(sample.gaps_ms, std::back_inserter(gaps.of(sample)));
  }
  const Usage usage = {.prompt_tokens = Total(succeeded, &Usage::prompt_tokens),
                       .cached_tokens = TotalCached(succeeded),
                       .output_tokens = Total(succeeded, &Usage::output_tokens)};
  return {.succeeded = std::ssize(succeeded),
          .failed = std::ssize(samples) - std::ssize(succeeded),
          .duration_s = duration_s,
          .ttft_ms = ttfts.Summarize(),
          .token_gap_ms = gaps.Summarize(),
          .requests_per_s = Ratio(succeeded.size(), duration_s).value_or(0),
          .usage = usage,
          .prompt_tokens_per_s = Ratio(usage.prompt_tokens, duration_s),
          .output_tokens_per_s = Ratio(usage.output_tokens, duration_s),
          .cached_share = Ratio(usage.cached_tokens, usage.prompt_tokens),
          .warm_cached_share = Ratio(TotalCached(warm), Total(warm, &Usage::prompt_tokens))};
}

}  // namespace kvkeep::bench
