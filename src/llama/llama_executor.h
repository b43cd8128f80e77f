// The Executor for GGUF models: libllama builds and runs each step's graph, in which kvkeep has
// replaced the cache, attention and products.
#pragma once

#include <llama-cpp.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "llama/calibration_memory.h"
#include "llama/model.h"
#include "llama/survey.h"
#include "llama/weight_store.h"

namespace kvkeep {

// What all executors of a model share. Immutable.
struct PreparedModel {
  llama_model_ptr model;
  std::vector<std::filesystem::path> files;
  std::vector<std::string> digests;  // [file]
  Survey survey;
  WeightStore weights;
};

struct CheckedExecutor {
  std::unique_ptr<Executor> executor;
  int64_t working_bytes = 0;  // Reserved for a step's tensors, logits and scratch.
};

// The executor borrows `prepared`.
Result<CheckedExecutor> CreateLlamaExecutor(const PreparedModel& prepared,
                                            const ExecutorOptions& options,
                                            CalibrationMemory& calibrations);

}  // namespace kvkeep
