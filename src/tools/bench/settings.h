// What load to put on a server. Plain values.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep::bench {

// Flags and saved runs spell these enumerations as the names beside them do.
enum class WorkloadKind { kShared, kChat, kRag, kUnique };
inline constexpr std::array<std::string_view, 4> kWorkloadNames = {"shared", "chat", "rag",
                                                                   "unique"};
enum class SweepKind { kNone, kWorkingSet, kRate, kConcurrency };
inline constexpr std::array<std::string_view, 4> kSweepNames = {"none", "working-set", "rate",
                                                                "concurrency"};

inline constexpr int32_t kMaxRequests = 1'000'000;
inline constexpr int32_t kMaxWorkingSet = kMaxRequests / 4;
inline constexpr int32_t kMaxConcurrency = 4096;
inline constexpr double kMinRate = 0.001;
inline constexpr double kMaxRate = 100'000;

// Sizes are in words, each of which is about a token.
struct WorkloadSettings {
  WorkloadKind kind = WorkloadKind::kShared;
  int32_t prefix_tokens = 1024;
  int32_t question_tokens = 32;
  int32_t output_tokens = 32;
  int32_t turns = 4;
  int32_t seed = 0;
};

// As asked for, a zero means "the default". In a step, only `rate` may be zero.
struct Load {
  int32_t requests = 0;
  int32_t working_set = 0;  // Documents or users.
  int32_t concurrency = 0;  // With a rate, only a limit.
  double rate = 0;          // Poisson arrivals a second.
};

struct Settings {
  WorkloadSettings workload;
  Load load;
  SweepKind sweep = SweepKind::kNone;
  std::vector<double> sweep_values;  // If empty, the sweep searches.
};

// Refuses settings that contradict each other, naming their flags.
Status Check(const Settings& settings);

// The load of one step, with defaults filled in. `value` is that of the swept setting, or zero for
// the first step of a search and for the only step of a run with no sweep.
Load LoadAt(const Settings& settings, double value);

double SweptValue(SweepKind sweep, const Load& load);

}  // namespace kvkeep::bench
