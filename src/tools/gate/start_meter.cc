#include "tools/gate/start_meter.h"

#include <algorithm>

namespace kvkeep {

void StartMeter::Observe(const std::optional<GaugeReading>& reading, int32_t num_running) {
  readable_ = reading.has_value();
  idle_ = num_running == 0;
  if (reading) {
    watermark_.Observe(reading->usage);
    const double usage_of_one = reading->usage / std::max(num_running, 1);
    room_ = usage_of_one > 0 ? (watermark_.level() - reading->usage) / usage_of_one : INT32_MAX;
    allowed_ = Allowance(*reading, num_running);
    last_usage_ = reading->usage;
  }
  started_ = 0;
}

int32_t StartMeter::Allowance(const GaugeReading& reading, int32_t num_running) const {
  if (!watermark_.is_open() || reading.waiting > 0) return 0;
  // A gauge that stands still while requests run may not have caught up with them.
  if (num_running > 0 && reading.usage == last_usage_) return 1;
  // Half of the room, because requests grow.
  const double allowed = std::min<double>(std::min(2 * started_, kMaxStartsPerReading), room_ / 2);
  return std::max(1, static_cast<int32_t>(allowed));
}

}  // namespace kvkeep
