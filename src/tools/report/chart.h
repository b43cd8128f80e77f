// The charts of every saved report, and of the README. They are inline SVG that is drawn here, so
// that a report shows them with no script; a Page's style sheet gives them their colours. All
// strings are plain text. Values that a scale cannot show are left out.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kvkeep::report {

enum class Spacing {
  kLinear,    // From zero.
  kLog,       // Ticks at 1, 2 and 5 times powers of ten.
  kDoubling,  // Logarithmic, with ticks at powers of two.
};

// Where values lie along an axis, and which of them to label.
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

struct Axis {
  std::string title;
  Spacing spacing = Spacing::kLinear;
};

struct Point {
  double x = 0;
  double y = 0;
};

struct Series {
  std::string name;
  size_t color = 0;  // Its place in the palette, which repeats.
  std::vector<Point> points;
  bool has_line = true;
  bool has_dots = true;
  bool is_secondary = false;  // A dashed line and hollow dots.
};

// A labelled vertical line.
struct Marker {
  std::string label;
  size_t color = 0;
  double x = 0;
};

struct LineChart {
  std::string title;
  Axis x;
  Axis y;
  std::vector<Series> series;
  std::vector<Marker> markers;
};

struct Bars {
  std::string name;
  size_t color = 0;
  std::vector<std::optional<double>> values;  // One for each category.
};

struct BarChart {
  std::string title;
  std::vector<std::string> categories;  // A few characters each.
  std::vector<Bars> series;
  double full_scale = 0;  // The bars' scale reaches at least this, so that charts can share one.
};

// A `figure` element, or nothing if there is nothing to draw.
std::string RenderHtml(const LineChart& chart);
std::string RenderHtml(const BarChart& chart);

}  // namespace kvkeep::report
