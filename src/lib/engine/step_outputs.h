// Whether what a step made for one request may be used, and cached.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvkeep/executor.h"

namespace kvkeep {

inline bool HasNan(std::span<const float> logits) {
  // Runs of a fixed length with no early exit, which compilers vectorise.
  constexpr size_t kRun = 256;
  for (; logits.size() >= kRun; logits = logits.subspan(kRun)) {
    const float* run = logits.data();
    int32_t found = 0;
    for (size_t i = 0; i < kRun / 2; ++i)
      found |= std::isunordered(run[i], run[i + kRun / 2]) ? -1 : 0;
    if (found != 0) return true;
  }
  return std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); });
}

// The request had `count` sequences of the executor's last step, from `first` on. `logits` are
// theirs, or none.
inline Status CheckStepOutputs(const Executor& executor, size_t first, size_t count,
                               std::span<const std::span<const float>> logits) {
  for (size_t index = first; index < first + count; ++index) {
    if (Status status = executor.SequenceStatus(index); !status) return status;
  }
  if (std::ranges::none_of(logits, HasNan)) return {};
  return Fail(ErrorCode::kUnsupported, "its logits are NaN");
}

}  // namespace kvkeep
