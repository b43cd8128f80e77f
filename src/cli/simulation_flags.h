// The flags with which `kvkeep replay` simulates a model on hardware.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/sizing_flags.h"
#include "tools/replay/simulation/study.h"

namespace kvkeep {

class SimulationFlags {
 public:
  std::vector<Argument> Arguments();

  // Nothing without --model.
  Result<std::optional<sim::Study>> Run(const Trace& trace) const;

 private:
  Result<sim::DeploymentOptions> Options(const Trace& trace) const;

  std::string model_;
  SizingFlags sizing_;
  sim::DeploymentOptions options_;
  int32_t block_tokens_ = 0;
  std::vector<double> speeds_;
  std::optional<int64_t> shared_bytes_;
  std::optional<int64_t> ram_rate_;
  std::optional<int64_t> disk_rate_;
  std::optional<int64_t> shared_rate_;
  std::chrono::milliseconds ttft_target_{0};
};

}  // namespace kvkeep
