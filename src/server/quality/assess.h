// What start-up asks about a lossy setting: its loss, or the smallest within a bound. Each answer
// is measured once for a model, and remembered.
#pragma once

#include <cstdint>
#include <optional>

#include "server/quality/measurement.h"
#include "server/quality/probe.h"

namespace kvkeep::quality {

inline constexpr double kDefaultFitKl = 0.01;
// Unless the user sets a bound, a setting above the first gets a warning, and above the second a
// refusal.
inline constexpr double kHeavyKl = 0.05;
inline constexpr double kWreckingKl = 0.25;

struct Assessment {
  Measurement measurement;
  bool recalled = false;  // Not measured now.
  Status stored;          // A failure means only that it will be measured again.
};

Result<Assessment> AssessSetting(const Subject& subject, const Formats& formats);
Result<Assessment> AssessFit(const Subject& subject, double max_kl);

enum class Verdict { kServe, kWarn, kRefuse };

// A model that predicts the text hardly better than chance, as one with random weights does, has
// nothing to wreck: only `max_kl` refuses it.
Verdict Judge(const Measurement& measurement, std::optional<double> max_kl, int32_t vocab_size);

}  // namespace kvkeep::quality
