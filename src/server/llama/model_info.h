// Works out what an executor tells the engine: its limits, and what its blocks depend on.
#pragma once

#include <span>
#include <string>

#include "kvkeep/executor.h"
#include "server/llama/llama_executor.h"

namespace kvkeep {

// Checks `options`. The identity is left empty, since it depends on the RoPE factors.
Result<ModelInfo> DescribeModel(const PreparedModel& prepared, const ExecutorOptions& options);

std::string ModelIdentity(const PreparedModel& prepared, std::span<const float> rope_factors);

}  // namespace kvkeep
