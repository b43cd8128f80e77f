#include "server/llama/generation_defaults.h"

#include <fmt/format.h>
#include <llama.h>

#include <algorithm>
#include <cfloat>
#include <charconv>
#include <optional>
#include <string_view>

#include "server/llama/model_file.h"

namespace kvkeep {
namespace {

class DefaultsReader {
 public:
  DefaultsReader(const llama_model* model, GenerationDefaults& defaults)
      : model_(model), defaults_(defaults) {}

  // Nothing if the key is absent, or is not a number in the range.
  std::optional<double> Number(const std::string& key, double lowest, double highest) {
    const std::optional<std::string> text = MetadataValue(model_, key);
    if (!text) return std::nullopt;
    double value = 0;
    const char* end = text->data() + text->size();
    const bool is_number = !text->empty() && std::from_chars(text->data(), end, value).ptr == end;
    if (is_number && value >= lowest && value <= highest) return value;
    defaults_.ignored.push_back(fmt::format("{}={:?}", key, *text));
    return std::nullopt;
  }

  template <typename T>
  void Set(T& option, std::string_view field, const std::string& key, double lowest,
           double highest) {
    const std::optional<double> value = Number(key, lowest, highest);
    if (!value) return;
    option = static_cast<T>(*value);
    defaults_.applied.push_back(fmt::format("{}={}", field, option));
  }

 private:
  const llama_model* model_;
  GenerationDefaults& defaults_;
};

}  // namespace

GenerationDefaults ReadGenerationDefaults(const llama_model* model) {
  GenerationDefaults defaults;
  SamplingOptions& sampling = defaults.sampling;
  DefaultsReader reader(model, defaults);
  const auto key = llama_model_meta_key_str;
  // For llama.cpp, a temperature below 0 is greedy, and a top_k below 0 keeps all.
  reader.Set(sampling.temperature, "temperature", key(LLAMA_MODEL_META_KEY_SAMPLING_TEMP), -100,
             100);
  reader.Set(sampling.top_k, "top_k", key(LLAMA_MODEL_META_KEY_SAMPLING_TOP_K), -1, INT32_MAX);
  reader.Set(sampling.top_p, "top_p", key(LLAMA_MODEL_META_KEY_SAMPLING_TOP_P), 0, 1);
  reader.Set(sampling.min_p, "min_p", key(LLAMA_MODEL_META_KEY_SAMPLING_MIN_P), 0, 1);
  sampling.temperature = std::max(sampling.temperature, 0.0F);
  sampling.top_k = std::max(sampling.top_k, 0);
  sampling.top_p = std::max(sampling.top_p, FLT_MIN);
  // llama.cpp's penalty looks back over so many tokens, and kvkeep's over all.
  if (reader.Number(key(LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_LAST_N), -1, INT32_MAX) != 0) {
    reader.Set(sampling.repetition_penalty, "repetition_penalty",
               key(LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_REPEAT), 0.01, 100);
  }
  reader.Set(defaults.max_tokens, "max_tokens", "kvkeep.max_new_tokens", 1, INT32_MAX);
  // kvkeep lacks these samplers, so only the value that turns each off is in range.
  reader.Number(key(LLAMA_MODEL_META_KEY_SAMPLING_MIROSTAT), 0, 0);
  reader.Number(key(LLAMA_MODEL_META_KEY_SAMPLING_XTC_PROBABILITY), 0, 0);
  return defaults;
}

}  // namespace kvkeep
