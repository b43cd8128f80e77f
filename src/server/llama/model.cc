#include "server/llama/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <new>

#include "lib/base/units.h"
#include "server/llama/added_keys.h"
#include "server/llama/file_digest.h"
#include "server/llama/llama_executor.h"
#include "server/llama/model_file.h"

namespace kvkeep {
namespace {

Result<PreparedModel> Prepare(const ModelFiles& files) {
  Result<llama_model_ptr> model = OpenModel(files);
  if (!model) return Fail(model.error());
  Result<Survey> survey = SurveyGraph(model->get());
  if (!survey) return Fail(Refusal(model->get(), survey.error().message));

  const std::span<const std::filesystem::path> parts = files.PartsOf(model->get());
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
    WeightStore weights(*survey);
    return PreparedModel{std::move(*model), std::move(digests), std::move(*factors),
                         std::move(*survey), std::move(weights)};
  } catch (const std::bad_alloc&) {
    return Fail(
        ErrorCode::kUnavailable,
        fmt::format("cannot load {}: its weights do not fit in memory", files.name().string()));
  }
}

}  // namespace

struct Model::Parts {
  PreparedModel prepared;
  Vocabulary vocabulary{prepared.model.get()};
  CalibrationMemory calibrations;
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
  // Or one model's KV could be stored under another's digest. A change also explains any failure.
  if (const Status unchanged = files.CheckUnchanged(); !unchanged) return Fail(unchanged.error());
  if (!prepared) return Fail(prepared.error());
  return std::unique_ptr<Model>(new Model(std::make_unique<Parts>(std::move(*prepared))));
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
         std::ranges::none_of(prepared.survey.layers, &LayerShape::value_in_key);
}

int64_t Model::working_bytes() const { return parts_->working_bytes; }

Result<std::unique_ptr<Executor>> Model::CreateExecutor(const ExecutorOptions& options) {
  return CreateLlamaExecutor(parts_->prepared, options, parts_->calibrations)
      .map([&](CheckedExecutor checked) {
        parts_->working_bytes = checked.working_bytes;
        return std::move(checked.executor);
      });
}

}  // namespace kvkeep
