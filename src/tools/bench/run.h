// What a run measured, and its statistics. Plain values; an absent one was not measured, or not
// reported by the server.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "tools/bench/settings.h"

namespace kvkeep::bench {

// The server's own counts of tokens.
struct Usage {
  std::optional<int64_t> prompt_tokens;
  std::optional<int64_t> cached_tokens;
  std::optional<int64_t> output_tokens;
};

// One request that ended. `due_ms` counts from the start of its step, and the other times from
// that.
struct Sample {
  double due_ms = 0;
  double sent_ms = 0;
  std::optional<double> ttft_ms;
  double total_ms = 0;
  bool is_warm = false;  // An earlier request with its prefix had a token before this one was due.
  Usage usage;
  std::optional<std::string> failure;  // The cause.
  std::vector<float> gaps_ms;          // Between chunks that carry tokens. Not saved.
};

struct Percentiles {
  int64_t count = 0;
  std::optional<double> p50;
  std::optional<double> p95;
  std::optional<double> p99;
};

struct Latencies {
  Percentiles cold;
  Percentiles warm;
  Percentiles all;
};

struct FailureCount {
  std::string cause;
  int64_t count = 0;
  std::string message;  // Of the first.
};

// All but the failures covers the requests that succeeded.
struct Summary {
  int64_t succeeded = 0;
  int64_t failed = 0;
  std::vector<FailureCount> failures;
  double duration_s = 0;
  Latencies ttft_ms;
  Latencies token_gap_ms;
  double requests_per_s = 0;
  Usage usage;  // Totals.
  std::optional<double> prompt_tokens_per_s;
  std::optional<double> output_tokens_per_s;
  std::optional<double> cached_share;       // Of prompt tokens.
  std::optional<double> warm_cached_share;  // Of warm requests' prompt tokens.
};

struct Step {
  Load load;
  Summary summary;
  std::vector<Sample> samples;  // In the order that they were due.
};

// Between two neighbouring values of the swept setting.
struct Cliff {
  double before = 0;
  double after = 0;
};

struct Run {
  std::string label;
  std::string started_at;
  std::string url;
  std::string model;
  bool uses_completions = false;
  bool ignore_eos = true;
  bool was_interrupted = false;
  WorkloadSettings workload;
  SweepKind sweep = SweepKind::kNone;
  std::vector<Step> steps;  // One or more, by rising value of the swept setting.
  std::optional<Cliff> cliff;
};

// Fails if the run was interrupted, or none of its requests succeeded.
Status CheckSucceeded(const Run& run);

// By nearest rank, so each is a value that was measured.
Percentiles PercentilesOf(std::vector<double> values);

// Fills in all but `failures`, whose messages the samples do not have.
Summary Summarize(std::span<const Sample> samples, double duration_s);

}  // namespace kvkeep::bench
