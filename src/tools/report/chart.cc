#include "tools/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "tools/report/text.h"

namespace kvkeep::report {
namespace {

// A saved run may hold any number, and these bounds keep the ticks few and finite.
constexpr double kLargest = 1e18;
constexpr double kSmallest = 1e-9;
constexpr int kMaxIntervals = 9;

// From zero, in about five steps of 1, 2 or 5 times a power of ten.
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

// 1, 2, 5, 10 and so on, or only the powers of ten where those would be crowded.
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

constexpr size_t kNumColors = 8;  // As in the page's style sheet.
constexpr double kLineChartWidth = 540;
constexpr double kLineChartHeight = 310;
constexpr double kLeft = 64;
constexpr double kRight = kLineChartWidth - 22;
constexpr double kTop = 10;
constexpr double kBottom = kLineChartHeight - 44;

// From values to the SVG's coordinates, in which y grows downward.
struct Plot {
  Scale x;
  Scale y;

  double X(double value) const { return kLeft + x.Fraction(value) * (kRight - kLeft); }
  double Y(double value) const { return kBottom - y.Fraction(value) * (kBottom - kTop); }
};

std::string Label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>", x, y, anchor,
                     Escape(text));
}

// The margins have room for "100,000" and no more, so what is larger is written as 1.5M or 2G.
std::string ShortNumber(double value) {
  if (std::round(value) < 1e6) return FormatNumber(value);
  std::string_view prefixes = "MGTPE";
  value /= 1e6;
  while (std::round(value) >= 1000 && prefixes.size() > 1) {
    value /= 1000;
    prefixes.remove_prefix(1);
  }
  return FormatNumber(value) + prefixes.front();
}

std::string Colored(size_t color, bool is_secondary, std::string_view svg) {
  return fmt::format("<g class='series c{}{}'>{}</g>\n", color % kNumColors,
                     is_secondary ? " secondary" : "", svg);
}

std::string LegendEntry(std::string_view swatch, std::string_view name) {
  return fmt::format("<li><svg viewBox='0 0 24 12'>{}</svg>{}</li>", swatch, Escape(name));
}

// The legend is HTML, so that the browser wraps long names.
std::string Figure(std::string_view title, Point size, std::string_view svg,
                   std::string_view legend) {
  return fmt::format(
      "<figure><figcaption>{0}</figcaption>\n<svg viewBox='0 0 {1} {2}' role='img' "
      "aria-label='{0}'>\n{3}</svg><ul class='legend'>{4}</ul></figure>\n",
      Escape(title), size.x, size.y, svg, legend);
}

std::string DrawAxes(const LineChart& chart, const Plot& plot) {
  std::string grid;
  std::string labels;
  for (const double tick : plot.x.ticks()) {
    grid += fmt::format("M{:.1f} {}V{}", plot.X(tick), kTop, kBottom);
    labels += Label(plot.X(tick), kBottom + 17, "middle", ShortNumber(tick));
  }
  for (const double tick : plot.y.ticks()) {
    grid += fmt::format("M{} {:.1f}H{}", kLeft, plot.Y(tick), kRight);
    labels += Label(kLeft - 7, plot.Y(tick) + 4, "end", ShortNumber(tick));
  }
  return fmt::format("<path class='grid' d='{}'/>{}{}<g transform='rotate(-90)'>{}</g>\n", grid,
                     labels, Label((kLeft + kRight) / 2, kBottom + 37, "middle", chart.x.title),
                     Label(-(kTop + kBottom) / 2, 12, "middle", chart.y.title));
}

// Empty if no point can be shown. A dot's title is its tooltip.
std::string DrawSeries(const Series& series, const Plot& plot) {
  std::string line;
  std::string dots;
  for (const auto& [x, y] : series.points) {
    if (!plot.x.CanShow(x) || !plot.y.CanShow(y)) continue;
    line += fmt::format("{:.1f},{:.1f} ", plot.X(x), plot.Y(y));
    if (!series.has_dots) continue;
    dots += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='{}'><title>{}; {}</title></circle>",
                        plot.X(x), plot.Y(y), series.has_line ? 3 : 2.2, FormatNumber(x),
                        FormatNumber(y));
  }
  if (line.empty()) return {};
  return Colored(series.color, series.is_secondary,
                 (series.has_line ? fmt::format("<polyline points='{}'/>", line) : "") + dots);
}

std::string Swatch(const Series& series) {
  return Colored(series.color, series.is_secondary,
                 fmt::format("{}{}", series.has_line ? "<polyline points='0,6 24,6'/>" : "",
                             series.has_dots ? "<circle cx='12' cy='6' r='3'/>" : ""));
}

// Each label has a row to itself, so that markers at one place stay legible.
std::string DrawMarker(const Marker& marker, size_t row, const Plot& plot) {
  if (!plot.x.CanShow(marker.x)) return {};
  const double x = plot.X(marker.x);
  const bool is_on_left = plot.x.Fraction(marker.x) < 0.2;
  return fmt::format("<g class='marker c{}'><path d='M{:.1f} {}V{}'/>{}</g>\n",
                     marker.color % kNumColors, x, kTop, kBottom,
                     Label(is_on_left ? x + 8 : x - 8, kTop + 14 * (row + 1.0),
                           is_on_left ? "start" : "end", marker.label));
}

Plot Fit(const LineChart& chart) {
  std::vector<double> xs;
  std::vector<double> ys;
  for (const Series& series : chart.series) {
    for (const Point& point : series.points) {
      xs.push_back(point.x);
      ys.push_back(point.y);
    }
  }
  for (const Marker& marker : chart.markers) xs.push_back(marker.x);
  return {Scale(chart.x.spacing, xs), Scale(chart.y.spacing, ys)};
}

double Largest(const BarChart& chart) {
  double largest = 0;
  for (const Bars& bars : chart.series) {
    for (const auto& value : bars.values) largest = std::max(largest, value.value_or(0));
  }
  return largest;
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

std::string RenderHtml(const LineChart& chart) {
  const Plot plot = Fit(chart);
  std::string svg = DrawAxes(chart, plot);
  std::string legend;
  for (const Series& series : chart.series) {
    const std::string drawn = DrawSeries(series, plot);
    if (!drawn.empty()) legend += LegendEntry(Swatch(series), series.name);
    svg += drawn;
  }
  if (legend.empty()) return {};
  for (size_t i = 0; i < chart.markers.size(); ++i) svg += DrawMarker(chart.markers[i], i, plot);
  return Figure(chart.title, {kLineChartWidth, kLineChartHeight}, svg, legend);
}

std::string RenderHtml(const BarChart& chart) {
  constexpr double kWidth = 340;
  constexpr double kStart = 36;
  constexpr double kLongest = kWidth - kStart - 56;
  constexpr double kPitch = 18;
  const double largest = Largest(chart);
  if (largest == 0) return {};
  const double full_scale = std::max(largest, chart.full_scale);
  std::string svg;
  double y = 0;
  for (size_t i = 0; i < chart.categories.size(); ++i, y += 10) {
    svg += Label(0, y + kPitch * chart.series.size() / 2 + 3, "start", chart.categories[i]);
    for (const Bars& bars : chart.series) {
      const std::optional<double> value = bars.values.at(i);
      const double length = value ? std::max(1.0, *value / full_scale * kLongest) : 0;
      svg += Colored(bars.color, false,
                     fmt::format("<rect x='{}' y='{}' width='{:.1f}' height='{}' rx='2'/>", kStart,
                                 y, length, kPitch - 3));
      svg += Label(kStart + length + 5, y + 12, "start", value ? ShortNumber(*value) : "none");
      y += kPitch;
    }
  }
  std::string legend;
  for (const Bars& bars : chart.series) {
    legend +=
        LegendEntry(Colored(bars.color, false, "<rect width='24' height='12' rx='2'/>"), bars.name);
  }
  return Figure(chart.title, {kWidth, y}, svg, legend);
}

}  // namespace kvkeep::report
