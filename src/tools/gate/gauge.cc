#include "tools/gate/gauge.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

// What follows the labels, whose quoted values may hold anything.
std::string_view SkipLabels(std::string_view text) {
  if (!text.starts_with('{')) return text;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '}' && !quoted) return text.substr(i + 1);
    if (text[i] == '"') quoted = !quoted;
    if (text[i] == '\\') ++i;
  }
  return {};
}

// From what follows a metric's name: labels, the value, and perhaps a timestamp.
std::optional<double> ValueOf(std::string_view sample) {
  sample = Trim(SkipLabels(Trim(sample)));
  sample = sample.substr(0, sample.find_first_of(" \t"));
  double value = 0;
  const auto [rest, error] = std::from_chars(sample.begin(), sample.end(), value);
  if (error != std::errc() || rest != sample.end() || !std::isfinite(value) || value < 0) return {};
  return value;
}

std::optional<double> Highest(std::string_view page, std::string_view name) {
  std::optional<double> highest;
  while (!page.empty()) {
    const size_t end = std::min(page.find('\n'), page.size());
    const std::string_view line = Trim(page.substr(0, end));
    page.remove_prefix(std::min(end + 1, page.size()));
    if (line.starts_with(name) && line.find_first_of("{ \t") == name.size()) {
      highest = std::max(highest, ValueOf(line.substr(name.size())));
    }
  }
  return highest;
}

std::optional<double> FirstOf(std::string_view page,
                              std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (const std::optional<double> value = Highest(page, name)) return value;
  }
  return {};
}

}  // namespace

// The names with no prefix are NIM's.
std::optional<GaugeReading> ParseGauge(std::string_view page) {
  const auto usage = FirstOf(
      page, {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "gpu_cache_usage_perc"});
  if (!usage) return {};
  const auto waiting = FirstOf(page, {"vllm:num_requests_waiting", "num_requests_waiting"});
  return GaugeReading{.usage = *usage, .waiting = waiting.value_or(0)};
}

}  // namespace kvkeep
