#include "server/llama/rope_factors.h"

#include <fmt/format.h>
#include <ggml-cpp.h>

#include <cstdlib>
#include <fstream>
#include <string_view>

#include "lib/base/check.h"
#include "server/llama/model_file.h"
#include "server/llama/runtime.h"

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

}  // namespace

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
  if (factors == nullptr || !std::string_view(factors->name).starts_with("rope_factors_")) return;
  KVKEEP_CHECK(ggml_nelements(factors) <= std::ssize(values_));
  tensor_ = *factors;
  tensor_.data = values_.data();
  factors = &tensor_;
}

}  // namespace kvkeep
