#include "llama/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <new>

#include "llama/file_digest.h"
#include "llama/llama_executor.h"
#include "llama/model_file.h"

namespace kvkeep {

struct Model::Parts {
  PreparedModel prepared;
  Vocabulary vocabulary{prepared.model.get()};
  CalibrationMemory calibrations;
  int64_t working_bytes = 0;
};

Result<std::unique_ptr<Model>> Model::Load(const std::filesystem::path& gguf) {
  const std::string state = FileState(gguf);
  Result<llama_model_ptr> model = OpenModel(gguf);
  if (!model) return Fail(model.error());
  Result<Survey> survey = SurveyGraph(model->get());
  if (!survey) return Fail(Refusal(model->get(), survey.error().message));

  std::vector<std::filesystem::path> files = ModelFiles(model->get(), gguf);
  std::vector<std::string> digests;
  for (const std::filesystem::path& file : files) {
    Result<std::string> digest = FileDigest(file, std::chrono::system_clock::now());
    if (!digest) return Fail(digest.error());
    digests.push_back(std::move(*digest));
  }
  try {
    WeightStore weights(survey->matrices);
    // Or one model's KV could be stored under another's digest.
    if (FileState(gguf) != state) {
      return Fail(ErrorCode::kIo,
                  fmt::format("{} changed while it was being loaded", gguf.string()));
    }
    return std::unique_ptr<Model>(new Model(std::make_unique<Parts>(
        PreparedModel{std::move(*model), std::move(files), std::move(digests), std::move(*survey),
                      std::move(weights)})));
  } catch (const std::bad_alloc&) {
    return Fail(ErrorCode::kUnavailable,
                fmt::format("cannot load {}: its weights do not fit in memory", gguf.string()));
  }
}

Model::Model(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Model::~Model() = default;

const Vocabulary& Model::vocabulary() const { return parts_->vocabulary; }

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
