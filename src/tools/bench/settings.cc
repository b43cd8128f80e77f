#include "tools/bench/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvkeep::bench {
namespace {

constexpr int32_t kDefaultWorkingSet = 8;
constexpr int32_t kDefaultRequests = 64;
constexpr int32_t kDefaultVisits = 4;  // To each document, or by each client.

bool HasWorkingSet(WorkloadKind kind) {
  return kind == WorkloadKind::kChat || kind == WorkloadKind::kRag;
}

Status Refuse(std::string message) { return Fail(ErrorCode::kInvalidArgument, std::move(message)); }

Status CheckStep(const Settings& settings, double value) {
  const Load load = LoadAt(settings, value);
  if (settings.workload.kind == WorkloadKind::kChat && load.rate == 0 &&
      load.concurrency > load.working_set) {
    return Refuse(
        fmt::format("a concurrency of {} needs as many chat users, but --working-set gives {}",
                    load.concurrency, load.working_set));
  }
  if (settings.sweep == SweepKind::kWorkingSet && load.requests <= load.working_set) {
    return Refuse(fmt::format("no request would be warm with --requests {} and a working set of {}",
                              load.requests, load.working_set));
  }
  return {};
}

// Whether a sweep of this kind can take a step at `value`.
bool IsInRange(SweepKind sweep, double value) {
  if (sweep == SweepKind::kRate) return value >= kMinRate && value <= kMaxRate;
  return value >= 1 && value == std::floor(value) &&
         value <= (sweep == SweepKind::kWorkingSet ? kMaxWorkingSet : kMaxConcurrency);
}

Status CheckSweepValues(const Settings& settings) {
  double previous = 0;
  for (const double value : settings.sweep_values) {
    if (!IsInRange(settings.sweep, value)) {
      return Refuse(fmt::format("--sweep-values: {} is not a possible {}", value,
                                kSweepNames[static_cast<size_t>(settings.sweep)]));
    }
    if (value <= std::exchange(previous, value)) return Refuse("--sweep-values must rise");
    if (Status status = CheckStep(settings, value); !status) return status;
  }
  return {};
}

}  // namespace

Status Check(const Settings& settings) {
  if (!HasWorkingSet(settings.workload.kind) &&
      (settings.load.working_set > 0 || settings.sweep == SweepKind::kWorkingSet)) {
    return Refuse("only --workload rag and --workload chat have a working set");
  }
  if (settings.sweep_values.empty()) return CheckStep(settings, 0);
  if (settings.sweep == SweepKind::kNone) return Refuse("--sweep-values needs --sweep");
  return CheckSweepValues(settings);
}

Load LoadAt(const Settings& settings, double value) {
  Load load = settings.load;
  // A search starts from the setting's own flag, or else from the least that can run.
  if (value == 0) value = SweptValue(settings.sweep, load);
  if (value == 0)
    value = settings.sweep == SweepKind::kWorkingSet ? std::max(1, load.concurrency) : 1;
  if (settings.sweep == SweepKind::kWorkingSet) load.working_set = static_cast<int32_t>(value);
  if (settings.sweep == SweepKind::kConcurrency) load.concurrency = static_cast<int32_t>(value);
  if (settings.sweep == SweepKind::kRate) load.rate = value;

  const int32_t clients = std::max(1, load.concurrency);
  const WorkloadSettings& workload = settings.workload;
  const bool is_chat = workload.kind == WorkloadKind::kChat;
  if (load.concurrency == 0) load.concurrency = load.rate > 0 ? kMaxConcurrency : 1;
  if (!HasWorkingSet(workload.kind)) load.working_set = 1;
  if (load.working_set == 0) load.working_set = std::max(kDefaultWorkingSet, is_chat ? clients : 1);
  if (load.requests == 0) {
    const int64_t visits = is_chat ? workload.turns : kDefaultVisits;
    load.requests = static_cast<int32_t>(std::clamp<int64_t>(
        std::max<int64_t>(visits * load.working_set, kDefaultVisits * int64_t{clients}),
        kDefaultRequests, kMaxRequests));
  }
  return load;
}

double SweptValue(SweepKind sweep, const Load& load) {
  if (sweep == SweepKind::kWorkingSet) return load.working_set;
  if (sweep == SweepKind::kConcurrency) return load.concurrency;
  return sweep == SweepKind::kRate ? load.rate : 0;
}

}  // namespace kvkeep::bench
