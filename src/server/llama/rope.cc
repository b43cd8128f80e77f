#include "server/llama/rope.h"

#include <fmt/format.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string_view>

#include "lib/base/check.h"
#include "server/llama/model_file.h"
#include "server/llama/runtime.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// Leaves `values` alone if `file`, whose header is `gguf`, has no such tensor.
bool ReadFactors(const std::filesystem::path& file, const gguf_context* gguf, const char* name,
                 std::vector<float>& values) {
  const int64_t id = gguf_find_tensor(gguf, name);
  if (id < 0) return true;
  if (gguf_get_tensor_type(gguf, id) != GGML_TYPE_F32) return false;
  const size_t size_bytes = gguf_get_tensor_size(gguf, id);
  values.resize(size_bytes / sizeof(float));
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(gguf_get_data_offset(gguf) + gguf_get_tensor_offset(gguf, id));
  return stream.read(reinterpret_cast<char*>(values.data()), size_bytes).good();
}

bool ReadListedFactors(const gguf_context* gguf, const std::string& key, RopeFactorSets& sets) {
  const int64_t id = gguf_find_key(gguf, key.c_str());
  if (id < 0) return true;
  if (gguf_get_kv_type(gguf, id) != GGUF_TYPE_ARRAY ||
      gguf_get_arr_type(gguf, id) != GGUF_TYPE_FLOAT32) {
    return false;
  }
  const auto* values = static_cast<const float*>(gguf_get_arr_data(gguf, id));
  sets.short_factors.assign(values, values + gguf_get_arr_n(gguf, id));
  sets.long_factors = sets.short_factors;
  return true;
}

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

Result<RopeFactorSets> RopeFactorSets::Read(const llama_model* model,
                                            std::span<const std::filesystem::path> files) {
  RopeFactorSets sets;
  if (const auto original = ArchitectureValue(model, "rope.scaling.original_context_length")) {
    sets.original_tokens = std::strtoll(original->c_str(), nullptr, 10);
  }
  for (const std::filesystem::path& file : files) {
    const Status read = CallLlama(ErrorCode::kIo, [&] {
      const gguf_context_ptr gguf(gguf_init_from_file(file.c_str(), {.no_alloc = true}));
      return gguf != nullptr &&
             ReadListedFactors(gguf.get(), Architecture(model) + ".rope.kvkeep.divisors", sets) &&
             ReadFactors(file, gguf.get(), "rope_factors_short.weight", sets.short_factors) &&
             ReadFactors(file, gguf.get(), "rope_factors_long.weight", sets.long_factors);
    });
    if (!read) {
      return Fail(ErrorCode::kIo, fmt::format("cannot read RoPE factors from {}", file.string()));
    }
  }
  return sets;
}

void RopeFactors::Visit(ggml_tensor* node) {
  if (values_.empty() || node->op != GGML_OP_ROPE) return;
  ggml_tensor*& factors = node->src[2];
  if (factors == nullptr && node->op_params[1] / 2 == std::ssize(values_)) {
    const size_t size_bytes = values_.size() * sizeof(float);
    tensor_ = {.type = GGML_TYPE_F32,
               .ne = {std::ssize(values_), 1, 1, 1},
               .nb = {sizeof(float), size_bytes, size_bytes, size_bytes},
               .data = values_.data()};
    factors = &tensor_;
  }
  if (factors == nullptr || !std::string_view(factors->name).starts_with("rope_factors_")) return;
  KVKEEP_CHECK(ggml_nelements(factors) <= std::ssize(values_));
  tensor_ = *factors;
  tensor_.data = values_.data();
  factors = &tensor_;
}

}  // namespace kvkeep
