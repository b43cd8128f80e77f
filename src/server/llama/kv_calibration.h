// The constants of a model's quantised KV: finding them, and keeping them. Not thread-safe.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/attention/calibration.h"
#include "server/llama/graph_info.h"
#include "server/llama/operation.h"
#include "server/llama/tensors.h"

namespace kvkeep {

// Gathers the queries, keys and values of the steps of one sequence, and makes the constants.
class KvSamples {
 public:
  // Borrows `graph`.
  explicit KvSamples(const GraphInfo& graph) : graph_(graph), layers_(graph.layers.size()) {}

  void BeginStep(int32_t first_position) { first_position_ = first_position; }

  // If `node` appends or attends, the result samples its input and then runs `operation`.
  Operation Watch(const ggml_tensor* node, Operation operation);

  // Serialised. Every layer must have been watched.
  std::string Constants() const;

 private:
  const GraphInfo& graph_;
  std::vector<std::optional<kernels::LayerCalibration>> layers_;  // Made with a layer's first keys.
  int32_t first_position_ = 0;
};

// Keeps them in memory and under kvkeep's home folder, so that a model is calibrated once. A file
// that is damaged or cannot be written only costs a calibration.
class CalibrationCache {
 public:
  // The constants for the identity and arithmetic of `info`.
  Result<std::string> Get(const ModelInfo& info,
                          const std::function<Result<std::string>()>& calibrate);

 private:
  std::map<std::string, std::string> constants_;  // By the name of their file.
};

}  // namespace kvkeep
