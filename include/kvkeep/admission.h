// When requests may start, and when they are refused. A plain value.
#pragma once

#include <chrono>
#include <cstdint>

namespace kvkeep {

struct AdmissionOptions {
  bool enable_priorities = true;  // If not, every request has priority 0.
  // Background requests do not start while this share of KV memory is held.
  double watermark = 0.88;
  // Bounds on requests that have not been admitted yet. Beyond them they are refused. Each of a
  // request's replies or beams counts as one.
  int32_t max_waiting_requests = 4096;
  std::chrono::milliseconds max_queue_time = std::chrono::minutes(10);
  // The oldest background request gets a turn ahead of all others once it has stood still this
  // long.
  std::chrono::milliseconds aging_time = std::chrono::seconds(30);
};

}  // namespace kvkeep
