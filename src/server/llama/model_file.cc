#include "server/llama/model_file.h"

#include <fmt/format.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <utility>

#include "server/llama/file_digest.h"
#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

const char* UnservableKind(const llama_model* model) {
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

// As in `name-00001-of-00003.gguf`. The name tells them before any is opened, so that each one's
// state is noted ahead of its reading.
std::vector<std::filesystem::path> PartsByName(const std::filesystem::path& gguf) {
  const std::string stem = gguf.stem();
  const std::string digits = stem.substr(stem.rfind('-') + 1);
  const auto count = static_cast<uint16_t>(std::strtoul(digits.c_str(), nullptr, 10));
  std::vector<std::filesystem::path> parts = SplitPaths(gguf, count);
  if (parts.empty()) parts.push_back(gguf);
  return parts;
}

// llama.cpp b9222 sizes a `mamba2` model's tensors by its count of attention heads, though its own
// converter writes 0 there. This is the override that loads such a file, or nothing for any other.
std::optional<llama_model_kv_override> Mamba2HeadCount(const std::filesystem::path& file) {
  std::optional<llama_model_kv_override> count;
  std::ignore = CallLlama(ErrorCode::kIo, [&] {
    const gguf_context_ptr gguf(gguf_init_from_file(file.c_str(), {.no_alloc = true}));
    const int64_t key = gguf ? gguf_find_key(gguf.get(), "mamba2.ssm.time_step_rank") : -1;
    if (key < 0 || gguf_get_kv_type(gguf.get(), key) != GGUF_TYPE_UINT32) return false;
    count = {LLAMA_KV_OVERRIDE_TYPE_INT,
             "mamba2.attention.head_count",
             {gguf_get_val_u32(gguf.get(), key)}};
    return true;
  });
  return count;
}

}  // namespace

std::vector<std::filesystem::path> SplitPaths(const std::filesystem::path& first, int count) {
  std::array<char, PATH_MAX> prefix{};
  if (llama_split_prefix(prefix.data(), prefix.size(), first.c_str(), 0, count) == 0) return {};
  std::vector<std::filesystem::path> parts;
  for (int index = 0; index < count; ++index) {
    std::array<char, PATH_MAX> path{};
    llama_split_path(path.data(), path.size(), prefix.data(), index, count);
    parts.emplace_back(path.data());
  }
  return parts;
}

Result<llama_model_ptr> OpenGguf(const ModelFiles& files, bool vocabulary_only) {
  const std::filesystem::path& gguf = files.name();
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
  // A mapping would follow writes to the file, and raise SIGBUS once that is cut short.
  params.use_mmap = false;
  params.use_direct_io = false;
  // ggml would repack weights for kernels of its own, whose bits depend on the batch.
  params.use_extra_bufts = false;
  std::vector<const char*> paths;
  for (const std::filesystem::path& path : files.paths()) paths.push_back(path.c_str());
  llama_model_ptr model;
  const auto load = [&] {
    model.reset(llama_model_load_from_splits(paths.data(), paths.size(), params));
    return model != nullptr;
  };
  Status loaded = CallLlama(ErrorCode::kInvalidArgument, load);
  if (const auto count = loaded ? std::nullopt : Mamba2HeadCount(files.paths().front())) {
    const std::array<llama_model_kv_override, 2> overrides = {*count};  // An empty one ends them.
    params.kv_overrides = overrides.data();
    loaded = CallLlama(ErrorCode::kInvalidArgument, load);
  }
  if (!loaded) return cannot_load(loaded.error().code, loaded.error().message);
  return model;
}

ModelFiles::ModelFiles(std::filesystem::path gguf)
    : name_(std::move(gguf)), paths_(PartsByName(name_)) {
  for (std::filesystem::path& path : paths_) {
    std::error_code error;  // Opening the model names a part that is missing.
    if (auto resolved = std::filesystem::canonical(path, error); !error) path = std::move(resolved);
    states_.push_back(FileState(path));
    if (const uintmax_t size = std::filesystem::file_size(path, error); !error) bytes_ += size;
  }
}

std::span<const std::filesystem::path> ModelFiles::PartsOf(const llama_model* model) const {
  const std::string count = MetadataValue(model, "split.count").value_or("1");
  return paths().first(
      std::clamp<size_t>(std::strtoul(count.c_str(), nullptr, 10), 1, paths_.size()));
}

Status ModelFiles::CheckUnchanged() const {
  for (size_t index = 0; index < paths_.size(); ++index) {
    if (FileState(paths_[index]) == states_[index]) continue;
    return Fail(ErrorCode::kIo,
                fmt::format("{} changed while it was being loaded", paths_[index].string()));
  }
  return {};
}

Result<llama_model_ptr> OpenModel(const ModelFiles& files) {
  Result<llama_model_ptr> model = OpenGguf(files, /*vocabulary_only=*/false);
  if (const char* kind = model ? UnservableKind(model->get()) : nullptr) {
    return Fail(Refusal(model->get(), kind));
  }
  return model;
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
