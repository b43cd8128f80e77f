#include "server/llama/kv_samples.h"

#include <utility>

#include "server/llama/rope_settings.h"
#include "server/llama/tensors.h"

namespace kvkeep {

Operation KvSamples::Watch(const ggml_tensor* node, Operation operation) {
  const bool attends = node->op == GGML_OP_FLASH_ATTN_EXT;
  if (!attends && !IsAppend(node)) return operation;
  const int32_t index = survey_.layer_of_cache.at(Root(attends ? node->src[1] : node)->name);
  const LayerShape& shape = survey_.layers[index];
  const ggml_tensor* input = node->src[0];
  const bool keys = !attends && AppendsKeys(node);
  if (keys && !layers_[index]) layers_[index].emplace(shape, RopeOfKeys(input, shape.key_dim));

  const int64_t head_stride = attends ? FloatStride(input, 2)
                              : keys  ? shape.key_dim
                                      : shape.value_dim;
  const kernels::HeadsView<const float> view{RowAt<float>(input, 0), FloatStride(input, 1),
                                             head_stride};
  return [=, this, operation = std::move(operation)](float* output, kernels::Worker worker) {
    if (worker.index() == 0) {
      kernels::LayerCalibration& layer = layers_[index].value();
      const auto tokens = static_cast<int32_t>(input->ne[1]);
      if (attends) {
        layer.AddQueries(view, static_cast<int32_t>(input->ne[2]), first_position_, tokens);
      } else if (keys) {
        layer.AddKeys(view, first_position_, tokens);
      } else {
        layer.AddValues(view, first_position_, tokens);
      }
    }
    worker.Barrier();
    operation(output, worker);
  };
}

std::string KvSamples::Constants() const {
  std::vector<kernels::LayerConstants> constants;
  constants.reserve(layers_.size());
  for (const auto& layer : layers_) constants.push_back(layer.value().Finish());
  return kernels::SerializeConstants(constants);
}

}  // namespace kvkeep
