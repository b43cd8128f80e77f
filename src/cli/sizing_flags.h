// The flags for hardware, the KV type and tiers, which `plan` and `replay` share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "lib/plan/plan.h"

namespace kvkeep {

class SizingFlags {
 public:
  std::vector<Argument> Arguments();

  // Sets the hardware, the format and the tiers.
  Status Apply(plan::PlanOptions& options) const;

 private:
  plan::HardwareOptions hardware_;
  // These two are negative unless they were given.
  double gpu_memory_utilization_ = -1;
  double headroom_ = -1;
  std::string kv_cache_dtype_ = "auto";
  std::optional<int64_t> ram_bytes_;
  std::optional<int64_t> disk_bytes_;
};

}  // namespace kvkeep
