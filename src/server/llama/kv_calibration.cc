#include "server/llama/kv_calibration.h"

#include <filesystem>
#include <optional>
#include <utility>

#include "lib/attention/calibration_text.h"
#include "lib/base/digest.h"
#include "lib/base/files.h"
#include "lib/base/home.h"
#include "server/llama/rope.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// Raise this when the same text would give other constants.
constexpr int64_t kCalibrationVersion = 1;
constexpr size_t kMaxCalibrationBytes = size_t{256} << 20;

// A file is this line, then the constants.
std::string ChecksumLine(const std::string& name, std::string_view constants) {
  return ToHex(Hasher().Add("name", name).Add("constants", constants).Finish()) + "\n";
}

std::optional<std::string> RecallConstants(const std::filesystem::path& file) {
  const std::string content = ReadSmallFile(file, kMaxCalibrationBytes).value_or("");
  std::string constants = content.substr(content.find('\n') + 1);
  if (!content.starts_with(ChecksumLine(file.filename(), constants))) return std::nullopt;
  return constants;
}

}  // namespace

Operation KvSamples::Watch(const ggml_tensor* node, Operation operation) {
  const bool attends = node->op == GGML_OP_FLASH_ATTN_EXT;
  if (!attends && !IsAppend(node)) return operation;
  const int32_t index = graph_.layer_of_cache.at(Root(attends ? node->src[1] : node)->name);
  const LayerShape& shape = graph_.layers[index];
  const ggml_tensor* input = node->src[0];
  const bool keys = !attends && AppendsKeys(node);
  if (keys && !layers_[index]) layers_[index].emplace(shape, RopeOfKeys(input, shape.key_dim));

  const int64_t head_stride = attends ? FloatStride(input, 2)
                              : keys  ? shape.key_dim
                                      : shape.value_dim;
  const kernels::HeadsView<const float> view{RowAt<float>(input, 0), FloatStride(input, 1),
                                             head_stride};
  const auto tokens = static_cast<int32_t>(input->ne[1]);
  const auto heads = static_cast<int32_t>(input->ne[2]);  // Of queries.
  return [=, this, operation = std::move(operation)](float* output, kernels::Team& team) {
    // One thread samples, so the constants do not depend on how many there are.
    kernels::LayerCalibration& layer = layers_[index].value();
    if (attends) {
      layer.AddQueries(view, heads, first_position_, tokens);
    } else if (keys) {
      layer.AddKeys(view, first_position_, tokens);
    } else {
      layer.AddValues(view, first_position_, tokens);
    }
    operation(output, team);
  };
}

std::string KvSamples::Constants() const {
  std::vector<kernels::LayerConstants> constants;
  constants.reserve(layers_.size());
  for (const auto& layer : layers_) constants.push_back(layer.value().Finish());
  return kernels::SerializeConstants(constants);
}

Result<std::string> CalibrationCache::Get(const ModelInfo& info,
                                          const std::function<Result<std::string>()>& calibrate) {
  const std::string name = ToHex(Hasher()
                                     .Add("version", kCalibrationVersion)
                                     .Add("text", kCalibrationText)
                                     .Add("model", info.identity)
                                     .Add("numerics", info.numerics_id)
                                     .Finish());
  if (const auto known = constants_.find(name); known != constants_.end()) return known->second;
  const Result<std::filesystem::path> file = HomeDirectory().map(
      [&](const std::filesystem::path& home) { return home / "calibrations" / name; });
  if (const auto recalled = file ? RecallConstants(*file) : std::nullopt) {
    return constants_[name] = *recalled;
  }
  return calibrate().map([&](const std::string& constants) {
    if (file) {  // If it cannot be written, the next start only calibrates again.
      std::ignore =
          WritePrivateFile(*file, ChecksumLine(name, constants) + constants, IfPresent::kReplace);
    }
    return constants_[name] = constants;
  });
}

}  // namespace kvkeep
