// Gathers the queries, keys and values of the steps of one sequence, and makes KV constants from
// them. Use it from one thread at a time.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/attention/calibration.h"
#include "server/llama/operation.h"
#include "server/llama/survey.h"

namespace kvkeep {

class KvSamples {
 public:
  // Borrows `survey`.
  explicit KvSamples(const Survey& survey) : survey_(survey), layers_(survey.layers.size()) {}

  void BeginStep(int32_t first_position) { first_position_ = first_position; }

  // If `node` appends or attends, the result samples its input and then runs `operation`.
  Operation Watch(const ggml_tensor* node, Operation operation);

  // Serialised. Every layer must have been watched.
  std::string Constants() const;

 private:
  const Survey& survey_;
  std::vector<std::optional<kernels::LayerCalibration>> layers_;  // Made with a layer's first keys.
  int32_t first_position_ = 0;
};

}  // namespace kvkeep
