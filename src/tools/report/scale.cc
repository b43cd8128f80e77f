#include "tools/report/scale.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace kvkeep::report {
namespace {

constexpr double kLargest = 1e18;
constexpr double kSmallest = 1e-9;
constexpr int kMaxIntervals = 9;

std::vector<double> LinearTicks(double high) {
  const double rough_step = std::max(high, kSmallest) / 5;
  const double power = std::pow(10, std::floor(std::log10(rough_step)));
  double step = 10 * power;
  for (const double multiple : {5, 2, 1}) {
    if (multiple * power >= rough_step) step = multiple * power;
  }
  std::vector<double> ticks = {0, step};
  while (ticks.back() < high) ticks.push_back(step * ticks.size());
  return ticks;
}

// Every nth power of `base`, for the least n that is not crowded.
std::vector<double> PowerTicks(double base, double low, double high) {
  const double first = std::floor(std::log2(low) / std::log2(base));
  const double span = std::max(1.0, std::ceil(std::log2(high) / std::log2(base)) - first);
  const double stride = std::ceil(span / kMaxIntervals);
  std::vector<double> ticks;
  for (int i = 0; i <= std::ceil(span / stride); ++i) {
    ticks.push_back(std::pow(base, first + i * stride));
  }
  return ticks;
}

std::vector<double> LogTicks(double low, double high) {
  if (high / low > 300) return PowerTicks(10, low, high);
  std::vector<double> ticks;
  for (int exponent = static_cast<int>(std::floor(std::log10(low)));; ++exponent) {
    for (const double multiple : {1, 2, 5}) {
      const double tick = multiple * std::pow(10, exponent);
      if (tick <= low) ticks.clear();
      ticks.push_back(tick);
      if (tick >= high && ticks.size() >= 2) return ticks;
    }
  }
}

}  // namespace

Scale::Scale(Spacing spacing, std::span<const double> values) : spacing_(spacing) {
  double low = kLargest;
  double high = 0;
  for (const double value : values) {
    if (!CanShow(value)) continue;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  if (high == 0) low = high = 1;
  if (spacing == Spacing::kLinear) {
    ticks_ = LinearTicks(high);
  } else {
    ticks_ = spacing == Spacing::kLog ? LogTicks(low, high) : PowerTicks(2, low, high);
  }
}

bool Scale::CanShow(double value) const {
  return value >= (spacing_ == Spacing::kLinear ? 0 : kSmallest) && value <= kLargest;
}

double Scale::Fraction(double value) const {
  if (spacing_ == Spacing::kLinear) return value / ticks_.back();
  return std::log(value / ticks_.front()) / std::log(ticks_.back() / ticks_.front());
}

}  // namespace kvkeep::report
