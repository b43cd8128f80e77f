#include "tools/gate/upstream_load.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxPageBytes = 32 << 20;
// No reading is trusted for longer than the interval and this.
constexpr std::chrono::seconds kTimeout{2};

std::string Explain(const HttpOutcome& outcome) {
  if (outcome.end == HttpEnd::kAbandoned) return "the page of metrics is over 32 MiB";
  if (outcome.end != HttpEnd::kComplete) return outcome.message;
  return fmt::format("no page of metrics has it, and the last had status {}; see --metrics-url",
                     outcome.status);
}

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
std::optional<UpstreamLoad> ParseUpstreamLoad(std::string_view page) {
  const auto usage = FirstOf(
      page, {"vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "gpu_cache_usage_perc"});
  if (!usage) return {};
  const auto waiting = FirstOf(page, {"vllm:num_requests_waiting", "num_requests_waiting"});
  return UpstreamLoad{.usage = *usage, .waiting = waiting.value_or(0)};
}

LoadPoller::LoadPoller(HttpClient& client, std::vector<HttpCall> pages,
                       std::chrono::milliseconds interval, OnReading on_reading)
    : client_(client),
      pages_(std::move(pages)),
      interval_(interval),
      on_reading_(std::move(on_reading)) {
  for (HttpCall& page : pages_) page.timeout = kTimeout;
}

void LoadPoller::StartIfDue(Instant now) {
  if (now < due_at_) return;
  due_at_ = Instant::max();
  client_.Start(pages_[page_index_],
                {.on_data =
                     [this](int /*status*/, std::string_view bytes) {
                       return body_.append(bytes).size() <= kMaxPageBytes;
                     },
                 .on_end = [this](const HttpOutcome& outcome) { Finish(outcome); }});
}

void LoadPoller::Finish(const HttpOutcome& outcome) {
  const std::string page = std::exchange(body_, {});
  const bool answered = outcome.end == HttpEnd::kComplete && outcome.status == 200;
  const std::optional<UpstreamLoad> reading = answered ? ParseUpstreamLoad(page) : std::nullopt;
  due_at_ = std::chrono::steady_clock::now() + interval_;
  if (!reading) {
    NoteFailure(outcome);
  } else if (std::exchange(failures_in_a_row_, 0) >= pages_.size()) {
    spdlog::info("The upstream's KV usage can be read now");
  }
  on_reading_(reading);
}

// It warns once, when every page has failed.
void LoadPoller::NoteFailure(const HttpOutcome& outcome) {
  page_index_ = (page_index_ + 1) % pages_.size();
  if (++failures_in_a_row_ == pages_.size()) {
    spdlog::warn("The upstream's KV usage cannot be read, so background requests wait: {}",
                 Explain(outcome));
  }
}

}  // namespace kvkeep
