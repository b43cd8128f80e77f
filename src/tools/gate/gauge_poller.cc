#include "tools/gate/gauge_poller.h"

#include <spdlog/spdlog.h>

#include <utility>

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

}  // namespace

GaugePoller::GaugePoller(HttpClient& client, std::vector<HttpCall> places,
                         std::chrono::milliseconds interval, OnReading on_reading)
    : client_(client),
      places_(std::move(places)),
      interval_(interval),
      on_reading_(std::move(on_reading)) {
  for (HttpCall& place : places_) place.timeout = kTimeout;
}

void GaugePoller::StartIfDue(Instant now) {
  if (now < due_at_) return;
  due_at_ = Instant::max();
  client_.Start(places_[place_],
                {.on_data =
                     [this](int /*status*/, std::string_view bytes) {
                       return page_.append(bytes).size() <= kMaxPageBytes;
                     },
                 .on_end = [this](const HttpOutcome& outcome) { Finish(outcome); }});
}

void GaugePoller::Finish(const HttpOutcome& outcome) {
  const std::string page = std::exchange(page_, {});
  const bool answered = outcome.end == HttpEnd::kComplete && outcome.status == 200;
  const std::optional<GaugeReading> reading = answered ? ParseGauge(page) : std::nullopt;
  due_at_ = std::chrono::steady_clock::now() + interval_;
  if (!reading) {
    NoteFailure(outcome);
  } else if (std::exchange(failures_in_a_row_, 0) >= places_.size()) {
    spdlog::info("The upstream's KV usage can be read now");
  }
  on_reading_(reading);
}

void GaugePoller::NoteFailure(const HttpOutcome& outcome) {
  place_ = (place_ + 1) % places_.size();
  if (++failures_in_a_row_ == places_.size()) {
    spdlog::warn("The upstream's KV usage cannot be read, so background requests wait: {}",
                 Explain(outcome));
  }
}

}  // namespace kvkeep
