#include "server/llama/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <new>
#include <vector>

#include "lib/attention/numerics.h"
#include "lib/base/digest.h"
#include "lib/base/units.h"
#include "server/llama/block_rating.h"
#include "server/llama/byte_pair_encoder.h"
#include "server/llama/file_digest.h"
#include "server/llama/llama_executor.h"
#include "server/llama/model_file.h"
#include "server/llama/runtime.h"
#include "server/llama/step_context.h"
#include "server/scan/scan.h"

namespace kvkeep {
namespace {

// libllama's masks grow with the square of a step.
constexpr int32_t kMaxStepTokens = 16384;
constexpr size_t kNumericsIdBytes = 6;

Result<PreparedModel> Prepare(const ModelFiles& files) {
  Result<llama_model_ptr> model = OpenModel(files);
  if (!model) return Fail(model.error());
  Result<GraphInfo> graph = InspectGraph(model->get());
  if (!graph) return Fail(Refusal(model->get(), graph.error().message));

  const std::span<const std::filesystem::path> parts = files.PartsOf(model->get());
  // This reads the files again, though from the page cache: libllama shows none of the bytes that
  // it read.
  std::vector<std::string> digests;
  for (const std::filesystem::path& part : parts) {
    Result<std::string> digest = HeadWithoutAddedKeys(part).and_then(
        [&](const FileHead& head) { return FileDigest(part, head); });
    if (!digest) return Fail(digest.error());
    digests.push_back(std::move(*digest));
  }
  Result<RopeFactorSets> factors = RopeFactorSets::Read(model->get(), parts);
  if (!factors) return Fail(factors.error());
  try {
    WeightStore weights(*graph);
    return PreparedModel{std::move(*model), std::move(digests), std::move(*factors),
                         std::move(*graph), std::move(weights)};
  } catch (const std::bad_alloc&) {
    return Fail(
        ErrorCode::kUnavailable,
        fmt::format("cannot load {}: its weights do not fit in memory", files.name().string()));
  }
}

Status CheckRange(std::string_view what, int32_t value, int32_t limit) {
  if (value >= 1 && value <= limit) return {};
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("{} must be from 1 to {}, not {}", what, limit, value));
}

Result<Layout> MakeLayout(const PreparedModel& prepared, const ExecutorOptions& options) {
  std::vector<LayerShape> layers = prepared.graph.layers;
  const std::vector<KvFormat>& formats = options.kv_formats;
  if (layers.empty() && std::ranges::any_of(formats, &KvFormat::quantised)) {
    return Fail(
        Refusal(prepared.model.get(),
                "quantised KV applies to attention layers, and it has only recurrent ones"));
  }
  if (formats.size() > 1 && formats.size() != layers.size()) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("{} KV formats were given for {} layers",
                                                         formats.size(), layers.size()));
  }
  for (size_t layer = 0; layer < layers.size() && !formats.empty(); ++layer) {
    layers[layer].format = formats[layer % formats.size()];
  }
  return Layout::Create(layers, options.block_tokens, prepared.graph.state_bytes);
}

Result<int32_t> ServedTokens(const Layout& layout, int32_t wanted, int32_t trained_tokens,
                             const ExecutorOptions& options) {
  if (wanted < 1 || wanted > trained_tokens) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("cannot serve a context of {} tokens: the model was trained for {}",
                            wanted, trained_tokens));
  }
  const int32_t served =
      layout.LongestSequence(options.kv_cache_bytes, options.max_step_tokens, wanted);
  if (served > 0) return served;
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("a KV cache of {} bytes is too small: one {} of this model takes {}",
                          options.kv_cache_bytes, layout.has_state() ? "sequence" : "block",
                          layout.PeakBytes(1, 1)));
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

// Every block's key covers this, so blocks are never reused across a change of arithmetic.
std::string NumericsId(const Layout& layout) {
  const std::vector<float> libm = LibmSamples();
  Hasher hasher;
  hasher.Add("kernel version", kernels::kKernelVersion)
      .Add("instruction set", kernels::TargetName())
      .Add("ggml", GgmlBuild())
      .Add("libm", std::as_bytes(std::span(libm)))
      .Add("model kernel version", kernels::kModelKernelVersion);
  if (layout.has_state()) hasher.Add("scan kernel version", kernels::kScanKernelVersion);
  const Digest digest = hasher.Finish();
  return ToHex(std::span(digest).first(kNumericsIdBytes));
}

std::string ModelIdentity(const PreparedModel& prepared, std::span<const float> rope_factors) {
  Hasher hasher;
  // Every other RoPE setting is in the files.
  for (const std::string& digest : prepared.digests) hasher.Add("file", digest);
  return ToHex(hasher.Add("rope factors", std::as_bytes(rope_factors)).Finish());
}

Result<ModelInfo> DescribeModel(const PreparedModel& prepared, const ExecutorOptions& options) {
  const llama_model* model = prepared.model.get();
  const int32_t trained = llama_model_n_ctx_train(model);
  if (trained < kTrialTokens) return Fail(Refusal(model, "its context is too short"));
  for (const Status& status :
       {CheckRange("the number of threads", options.threads, GGML_MAX_N_THREADS),
        CheckRange("the number of tokens in a step", options.max_step_tokens, kMaxStepTokens),
        CheckRange("the number of sequences in a step", options.max_step_sequences,
                   StepContext::kMaxSequences)}) {
    if (!status) return Fail(status.error());
  }
  Result<Layout> layout = MakeLayout(prepared, options);
  if (!layout) return Fail(layout.error());
  const int32_t wanted = options.max_model_len == 0 ? trained : options.max_model_len;
  const Result<int32_t> served = ServedTokens(*layout, wanted, trained, options);
  if (!served) return Fail(served.error());
  return ModelInfo{
      .layout = *layout,
      .vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model)),
      .max_model_len = *served,
      .max_step_tokens = options.max_step_tokens,
      .max_step_sequences = options.max_step_sequences,
      .identity = ModelIdentity(prepared, prepared.rope_factors.For(wanted)),
      .numerics_id = options.numerics_id.empty() ? NumericsId(*layout) : options.numerics_id,
      .rating_id = std::string(layout->has_state() ? "" : kRatingId),
      .max_bounded_len = wanted,
      .max_logit_rows = options.max_step_tokens};
}

}  // namespace

struct Model::Parts {
  PreparedModel prepared;
  std::shared_ptr<const BytePairEncoder> encoder;
  Vocabulary vocabulary{prepared.model.get(), encoder};
  CalibrationCache calibrations;
  int64_t working_bytes = 0;
};

Result<std::unique_ptr<Model>> Model::Load(const std::filesystem::path& gguf,
                                           int64_t memory_bytes) {
  const ModelFiles files(gguf);
  if (files.bytes() > memory_bytes) {
    return Fail(
        ErrorCode::kUnavailable,
        fmt::format("cannot load {}: it takes {}, which is more than the {} of memory that "
                    "this process may use",
                    gguf.string(), FormatByteSize(files.bytes()), FormatByteSize(memory_bytes)));
  }
  Result<PreparedModel> prepared = Prepare(files);
  const auto encoder = prepared.and_then([&](const PreparedModel& ready) {
    return BytePairEncoder::Read(ready.model.get(), files.paths().front());
  });
  // Or one model's KV could be stored under another's digest. A change also explains any failure.
  if (const Status unchanged = files.CheckUnchanged(); !unchanged) return Fail(unchanged.error());
  if (!encoder) return Fail(encoder.error());
  return std::unique_ptr<Model>(new Model(std::make_unique<Parts>(std::move(*prepared), *encoder)));
}

Model::Model(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Model::~Model() = default;

const Vocabulary& Model::vocabulary() const { return parts_->vocabulary; }

GenerationDefaults Model::generation_defaults() const {
  return ReadGenerationDefaults(parts_->prepared.model.get());
}

int32_t Model::trained_context() const {
  return llama_model_n_ctx_train(parts_->prepared.model.get());
}

int64_t Model::weight_bytes() const { return llama_model_size(parts_->prepared.model.get()); }

bool Model::expands_latent() const {
  const PreparedModel& prepared = parts_->prepared;
  return ArchitectureValue(prepared.model.get(), "attention.kv_lora_rank").value_or("0") != "0" &&
         std::ranges::none_of(prepared.graph.layers, &LayerShape::value_in_key);
}

int64_t Model::working_bytes() const { return parts_->working_bytes; }

Result<std::unique_ptr<Executor>> Model::CreateExecutor(const ExecutorOptions& options) {
  return DescribeModel(parts_->prepared, options)
      .and_then([&](ModelInfo info) {
        return CreateLlamaExecutor(parts_->prepared, std::move(info), options,
                                   parts_->calibrations);
      })
      .map([&](CheckedExecutor checked) {
        parts_->working_bytes = checked.working_bytes;
        return std::move(checked.executor);
      });
}

}  // namespace kvkeep
