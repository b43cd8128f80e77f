// The Executor for GGUF models: libllama builds a step's graph, and kvkeep runs it with its own
// cache, attention, recurrences and products.
#pragma once

#include <llama-cpp.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "server/llama/graph_info.h"
#include "server/llama/kv_calibration.h"
#include "server/llama/model.h"
#include "server/llama/rope.h"
#include "server/llama/weight_store.h"

namespace kvkeep {

// The checks at load run a sequence of this length beside a sequence of one token.
inline constexpr int32_t kTrialTokens = 4;

// What all executors of a model share, none of which lies in a file. Making the first executor
// packs the weights, and from then on it is immutable.
struct PreparedModel {
  llama_model_ptr model;
  std::vector<std::string> digests;  // [file]
  RopeFactorSets rope_factors;
  GraphInfo graph;
  WeightStore weights;
  std::optional<Status> node_check;  // The first executor's, which cannot be repeated.
};

struct CheckedExecutor {
  std::unique_ptr<Executor> executor;
  int64_t working_bytes = 0;  // Reserved for a step's tensors, logits and scratch.
};

// The executor borrows `prepared`.
Result<CheckedExecutor> CreateLlamaExecutor(PreparedModel& prepared, ModelInfo info,
                                            const ExecutorOptions& options,
                                            CalibrationCache& calibrations);

}  // namespace kvkeep
