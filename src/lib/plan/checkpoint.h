// Weighs a checkpoint from its safetensors headers or their index. No tensor is read.
#pragma once

#include <filesystem>
#include <string_view>

#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

inline constexpr std::string_view kCheckpointIndex = "model.safetensors.index.json";

// If `folder` has either, sets the model's `checkpoint_bytes` and replaces its `weight_notes`. What
// is there and cannot be used gets a note. `is_fp32` is what the config says of its tensors.
void WeighCheckpoint(const std::filesystem::path& folder, bool is_fp32, ModelSpec& model);

}  // namespace kvkeep::plan
