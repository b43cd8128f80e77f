#include "server/llama/model_info.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "lib/attention/numerics.h"
#include "lib/base/digest.h"
#include "server/llama/block_rating.h"
#include "server/llama/runtime.h"
#include "server/llama/step_context.h"

namespace kvkeep {
namespace {

// libllama's masks grow with the square of a step.
constexpr int32_t kMaxStepTokens = 16384;
constexpr size_t kNumericsIdBytes = 6;

Status CheckRange(std::string_view what, int32_t value, int32_t limit) {
  if (value >= 1 && value <= limit) return {};
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("{} must be from 1 to {}, not {}", what, limit, value));
}

Result<Layout> MakeLayout(std::vector<LayerShape> layers, const ExecutorOptions& options) {
  const std::vector<KvFormat>& formats = options.kv_formats;
  if (formats.size() > 1 && formats.size() != layers.size()) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("{} KV formats were given for {} layers",
                                                         formats.size(), layers.size()));
  }
  for (size_t layer = 0; layer < layers.size() && !formats.empty(); ++layer) {
    layers[layer].format = formats[layer % formats.size()];
  }
  return Layout::Create(layers, options.block_tokens);
}

int32_t WantedTokens(int32_t trained_tokens, const ExecutorOptions& options) {
  return options.max_model_len == 0 ? trained_tokens : options.max_model_len;
}

Result<int32_t> ServedTokens(const Layout& layout, int32_t trained_tokens,
                             const ExecutorOptions& options) {
  const int32_t wanted = WantedTokens(trained_tokens, options);
  if (wanted < 1 || wanted > trained_tokens) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("cannot serve a context of {} tokens: the model was trained for {}",
                            wanted, trained_tokens));
  }
  const int32_t served =
      layout.LongestSequence(options.kv_cache_bytes, options.max_step_tokens, wanted);
  if (served > 0) return served;
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("a KV cache of {} bytes is too small: one block of this model takes {}",
                          options.kv_cache_bytes, layout.PeakBytes(1, 1)));
}

// ggml calls libm for RoPE and activations, and libm's last bits vary by version and by CPU.
std::vector<float> LibmSamples() {
  std::vector<float> samples;
  for (int step = 1; step <= 20'000; ++step) {
    const float x = static_cast<float>(step) / 2'500;
    samples.insert(samples.end(), {std::sin(70 * x), std::cos(70 * x), std::exp(x - 4),
                                   std::tanh(x - 4), std::log(x), std::pow(10'000.0F, -x / 8)});
  }
  return samples;
}

std::string NumericsId() {
  const std::vector<float> libm = LibmSamples();
  Hasher hasher;
  hasher.Add("kernel version", kernels::kKernelVersion)
      .Add("instruction set", kernels::TargetName())
      .Add("ggml", GgmlBuild())
      .Add("libm", std::as_bytes(std::span(libm)))
      .Add("model kernel version", kernels::kModelKernelVersion);
  const Digest digest = hasher.Finish();
  return ToHex(std::span(digest).first(kNumericsIdBytes));
}

}  // namespace

Result<ModelInfo> DescribeModel(const PreparedModel& prepared, const ExecutorOptions& options) {
  for (const Status& status :
       {CheckRange("the number of threads", options.threads, GGML_MAX_N_THREADS),
        CheckRange("the number of tokens in a step", options.max_step_tokens, kMaxStepTokens),
        CheckRange("the number of sequences in a step", options.max_step_sequences,
                   StepContext::kMaxSequences)}) {
    if (!status) return Fail(status.error());
  }
  const llama_model* model = prepared.model.get();
  Result<Layout> layout = MakeLayout(prepared.survey.layers, options);
  if (!layout) return Fail(layout.error());
  const Result<int32_t> served = ServedTokens(*layout, llama_model_n_ctx_train(model), options);
  if (!served) return Fail(served.error());
  return ModelInfo{.layout = std::move(*layout),
                   .vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model)),
                   .max_model_len = *served,
                   .max_step_tokens = options.max_step_tokens,
                   .max_step_sequences = options.max_step_sequences,
                   .numerics_id = options.numerics_id.empty() ? NumericsId() : options.numerics_id,
                   .rating_id = std::string(kRatingId),
                   .max_bounded_len = WantedTokens(llama_model_n_ctx_train(model), options)};
}

std::string ModelIdentity(const PreparedModel& prepared, std::span<const float> rope_factors) {
  Hasher hasher;
  // Every other RoPE setting is in the files.
  for (const std::string& digest : prepared.digests) hasher.Add("file", digest);
  return ToHex(hasher.Add("rope factors", std::as_bytes(rope_factors)).Finish());
}

}  // namespace kvkeep
