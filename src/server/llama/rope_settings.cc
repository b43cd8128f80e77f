#include "server/llama/rope_settings.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// These leave each channel of a head where it is.
bool KeepsChannels(const ggml_tensor* node) {
  switch (node->op) {
    case GGML_OP_VIEW:
    case GGML_OP_RESHAPE:
    case GGML_OP_CONT:
    case GGML_OP_REPEAT:
    case GGML_OP_RMS_NORM:
    case GGML_OP_NORM:
    case GGML_OP_MUL:
    case GGML_OP_SCALE:
      return true;
    default:
      return false;
  }
}

kernels::Rope FindRope(const ggml_tensor* node) {
  while (KeepsChannels(node)) node = node->src[0];
  if (node->op == GGML_OP_ROPE) {
    return {.frequencies = RopeFrequencies(node), .interleaved = node->op_params[2] == 0};
  }
  if (node->op != GGML_OP_CONCAT || node->op_params[0] != 0) return {};
  kernels::Rope rope = FindRope(node->src[1]);
  if (rope.frequencies.empty()) return FindRope(node->src[0]);
  rope.first_channel += static_cast<int32_t>(node->src[0]->ne[0]);
  return rope;
}

}  // namespace

// The indices of op_params are those of ggml_rope_ext.
std::vector<float> RopeFrequencies(const ggml_tensor* rope) {
  const auto number = [&](int index) { return std::bit_cast<float>(rope->op_params[index]); };
  const int32_t channels = rope->op_params[1];
  const float base = number(5);
  const float scale = number(6);
  const float extrapolation = number(7);
  float ramp[2];  // YaRN leaves the pairs before this alone, and scales those after it.
  ggml_rope_yarn_corr_dims(channels, rope->op_params[4], base, number(9), number(10), ramp);

  std::vector<float> frequencies;
  for (int32_t pair = 0; pair < channels / 2; ++pair) {
    double frequency = std::pow(double{base}, -2.0 * pair / channels);
    if (rope->src[2] != nullptr) frequency /= RowAt<float>(rope->src[2], 0)[pair];
    const float along = (static_cast<float>(pair) - ramp[0]) / std::max(ramp[1] - ramp[0], 1e-3F);
    const double unscaled =
        extrapolation == 0 ? 0 : extrapolation * (1 - std::clamp(along, 0.F, 1.F));
    frequency *= scale * (1 - unscaled) + unscaled;
    frequencies.push_back(std::abs(frequency) < 1e3 ? static_cast<float>(frequency) : 0);
  }
  return frequencies;
}

float RopeMagnitude(const ggml_tensor* rope) {
  const auto number = [&](int index) { return std::bit_cast<float>(rope->op_params[index]); };
  const bool yarn = number(7) != 0;
  return number(8) * (yarn ? 1 + 0.1F * std::log(1 / number(6)) : 1);
}

kernels::Rope RopeOfKeys(const ggml_tensor* keys, int32_t key_dim) {
  const kernels::Rope rope = FindRope(keys);
  return rope.first_channel + 2 * std::ssize(rope.frequencies) <= key_dim ? rope : kernels::Rope();
}

}  // namespace kvkeep
