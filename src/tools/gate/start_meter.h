// How many background sequences may start on one reading of the upstream's gauge. The gauge shows a
// request only some time after its start, so one low reading must not release a backlog. Not
// thread-safe.
#pragma once

#include <cstdint>
#include <optional>

#include "lib/schedule/watermark.h"
#include "tools/gate/gauge.h"

namespace kvkeep {

class StartMeter {
 public:
  static constexpr int32_t kMaxStartsPerReading = 64;

  explicit StartMeter(double watermark) : watermark_(watermark) {}

  // `reading` is empty if the gauge could not be read. `num_running` counts both classes.
  void Observe(const std::optional<GaugeReading>& reading, int32_t num_running);

  // Several sequences may exceed the allowance together, or they would never start, but only if
  // they are likely to fit below the watermark. With none running, usage says nothing of their
  // size.
  bool allows_start(int32_t sequences) const {
    const bool is_first = idle_ && started_ == 0;
    return readable_ && started_ < allowed_ &&
           (sequences == 1 || is_first || started_ + sequences <= room_);
  }
  void NoteStart(int32_t sequences) { started_ += sequences; }

  bool is_readable() const { return readable_; }
  double last_usage() const { return last_usage_; }

 private:
  int32_t Allowance(const GaugeReading& reading, int32_t num_running) const;

  Watermark watermark_;
  bool readable_ = false;
  bool idle_ = true;
  double last_usage_ = 0;
  double room_ = 0;      // Below the watermark, in sequences of the running ones' mean size.
  int32_t allowed_ = 0;  // These two are since the last reading.
  int32_t started_ = 0;
};

}  // namespace kvkeep
