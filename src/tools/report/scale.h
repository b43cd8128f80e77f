// Where values lie along a chart's axis, and which of them to label.
#pragma once

#include <span>
#include <vector>

namespace kvkeep::report {

enum class Spacing {
  kLinear,    // From zero.
  kLog,       // Ticks at 1, 2 and 5 times powers of ten.
  kDoubling,  // Logarithmic, with ticks at powers of two.
};

class Scale {
 public:
  // Covers those of `values` that it can show, from one round number to another.
  Scale(Spacing spacing, std::span<const double> values);

  // False for NaN, negative and absurd values, and for zero on a logarithmic scale.
  bool CanShow(double value) const;

  // 0 at the first tick, and 1 at the last.
  double Fraction(double value) const;

  const std::vector<double>& ticks() const { return ticks_; }  // Two or more, rising.

 private:
  Spacing spacing_;
  std::vector<double> ticks_;
};

}  // namespace kvkeep::report
