#include "cli/bench_progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <indicators/progress_bar.hpp>
#include <iostream>
#include <memory>
#include <optional>

namespace kvkeep {
namespace {

namespace option = indicators::option;

class StepBars {
 public:
  explicit StepBars(bench::SweepKind sweep) : sweep_(sweep) {}
  StepBars(const StepBars&) = delete;
  StepBars& operator=(const StepBars&) = delete;
  ~StepBars() {
    if (bar_ && !bar_->is_completed()) std::cerr << '\n';
  }

  void Show(const bench::Progress& progress) {
    const double value = bench::SweptValue(sweep_, progress.load);
    if (!bar_ || value != value_) Begin(value, progress.load.requests);
    if (bar_->is_completed()) return;
    bar_->set_option(option::PostfixText(
        fmt::format("{}/{}, {} failed", progress.ended, progress.load.requests, progress.failed)));
    bar_->set_progress(progress.ended);
  }

 private:
  void Begin(double value, int32_t requests) {
    value_ = value;
    const std::string_view name = bench::kSweepNames[static_cast<size_t>(sweep_)];
    bar_.emplace(option::Stream(std::cerr), option::BarWidth(24), option::MaxProgress(requests),
                 option::ShowElapsedTime(true),
                 option::PrefixText(value > 0 ? fmt::format("{} {:<5} ", name, value) : ""));
  }

  bench::SweepKind sweep_;
  double value_ = 0;
  std::optional<indicators::ProgressBar> bar_;
};

}  // namespace

std::function<void(const bench::Progress&)> ProgressDisplay(bench::SweepKind sweep) {
  if (isatty(STDERR_FILENO) == 0) return [](const bench::Progress&) {};
  return [bars = std::make_shared<StepBars>(sweep)](const bench::Progress& progress) {
    bars->Show(progress);
  };
}

}  // namespace kvkeep
