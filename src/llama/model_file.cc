#include "llama/model_file.h"

#include <fmt/format.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "llama/runtime.h"

namespace kvkeep {
namespace {

const char* UnservableKind(const llama_model* model) {
  if (llama_model_is_hybrid(model)) return "it is a hybrid of attention and recurrent layers";
  if (llama_model_is_recurrent(model)) return "it is a recurrent model, with no KV cache";
  if (llama_model_is_diffusion(model)) return "it is a diffusion model";
  if (llama_model_has_encoder(model)) return "it is an encoder model";
  if (ArchitectureValue(model, "pooling_type").value_or("0") != "0") {
    return "it is an embedding model";
  }
  if (ArchitectureValue(model, "attention.causal") == "false") return "its attention is non-causal";
  if (llama_vocab_type(llama_model_get_vocab(model)) == LLAMA_VOCAB_TYPE_NONE) {
    return "it has no tokenizer";
  }
  return nullptr;
}

Result<llama_model_ptr> OpenGguf(const std::filesystem::path& gguf, bool vocabulary_only) {
  if (const Status ready = InitializeLlama(); !ready) return Fail(ready.error());
  const auto cannot_load = [&](ErrorCode code, const std::string& reason) {
    return Fail(code, fmt::format("cannot load {}: {}", gguf.string(), reason));
  };
  std::error_code error;
  if (!std::filesystem::is_regular_file(gguf, error)) {
    return cannot_load(ErrorCode::kIo, error ? error.message() : "it is not a file");
  }

  std::array<ggml_backend_dev_t, 1> no_devices{};
  llama_model_params params = llama_model_default_params();
  params.devices = no_devices.data();
  params.vocab_only = vocabulary_only;
  params.n_gpu_layers = 0;
  params.use_mmap = true;
  params.use_direct_io = false;
  params.use_extra_bufts = false;
  llama_model_ptr model;
  const Status loaded = CallLlama(ErrorCode::kInvalidArgument, [&] {
    model.reset(llama_model_load_from_file(gguf.c_str(), params));
    return model != nullptr;
  });
  if (!loaded) return cannot_load(loaded.error().code, loaded.error().message);
  return model;
}

}  // namespace

Result<llama_model_ptr> OpenModel(const std::filesystem::path& gguf) {
  Result<llama_model_ptr> model = OpenGguf(gguf, /*vocabulary_only=*/false);
  if (const char* kind = model ? UnservableKind(model->get()) : nullptr) {
    return Fail(Refusal(model->get(), kind));
  }
  return model;
}

Result<llama_model_ptr> OpenVocabulary(const std::filesystem::path& gguf) {
  return OpenGguf(gguf, /*vocabulary_only=*/true);
}

std::vector<std::filesystem::path> ModelFiles(const llama_model* model,
                                              const std::filesystem::path& gguf) {
  const auto count = static_cast<int>(
      std::strtol(MetadataValue(model, "split.count").value_or("1").c_str(), nullptr, 10));
  if (count <= 1) return {gguf};
  std::array<char, PATH_MAX> prefix{};
  llama_split_prefix(prefix.data(), prefix.size(), gguf.c_str(), 0, count);
  std::vector<std::filesystem::path> files;
  for (int index = 0; index < count; ++index) {
    std::array<char, PATH_MAX> path{};
    llama_split_path(path.data(), path.size(), prefix.data(), index, count);
    files.emplace_back(path.data());
  }
  return files;
}

std::optional<std::string> MetadataValue(const llama_model* model, const std::string& key) {
  std::array<char, 128> text{};
  if (llama_model_meta_val_str(model, key.c_str(), text.data(), text.size()) < 0) {
    return std::nullopt;
  }
  return text.data();
}

std::string Architecture(const llama_model* model) {
  return MetadataValue(model, "general.architecture").value_or("unnamed");
}

std::optional<std::string> ArchitectureValue(const llama_model* model, const std::string& key) {
  return MetadataValue(model, Architecture(model) + "." + key);
}

Error Refusal(const llama_model* model, const std::string& reason) {
  return {ErrorCode::kUnsupported,
          fmt::format("cannot serve this {} model: {}", Architecture(model), reason)};
}

}  // namespace kvkeep
