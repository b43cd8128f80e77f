// Opens a GGUF model with llama.cpp, and answers questions about it. Thread-safe.
#pragma once

#include <llama-cpp.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

// PREFIX-00001-of-00003.gguf and so on. Empty unless `first` is named as the first of `count`
// parts.
std::vector<std::filesystem::path> SplitPaths(const std::filesystem::path& first, int count);

// A model's files, as they were when this was made.
class ModelFiles {
 public:
  // Of a split model, `gguf` is the first part, whose name says how many there are.
  explicit ModelFiles(std::filesystem::path gguf);

  const std::filesystem::path& name() const { return name_; }
  // With links resolved, so that one which is moved meanwhile changes nothing.
  std::span<const std::filesystem::path> paths() const { return paths_; }
  int64_t bytes() const { return bytes_; }

  // Those that `model` was opened from. A whole model may be named like a part.
  std::span<const std::filesystem::path> PartsOf(const llama_model* model) const;

  // Fails if any has been written to, replaced or removed since.
  Status CheckUnchanged() const;

 private:
  std::filesystem::path name_;
  std::vector<std::filesystem::path> paths_;
  std::vector<std::string> states_;  // [path]
  int64_t bytes_ = 0;
};

// Copies the weights, as they are in the files, into memory. Refuses a kind of model that kvkeep's
// cache cannot serve.
Result<llama_model_ptr> OpenModel(const ModelFiles& files);

// The same for any kind of model, and perhaps for only its metadata and its tokenizer.
Result<llama_model_ptr> OpenGguf(const ModelFiles& files, bool vocabulary_only);

// As text, of which only the start if it is long.
std::optional<std::string> MetadataValue(const llama_model* model, const std::string& key);

std::string Architecture(const llama_model* model);

// The value of `key` below the model's architecture, such as "llama." + key, as text.
std::optional<std::string> ArchitectureValue(const llama_model* model, const std::string& key);

// The error for a model that kvkeep cannot run: names its architecture, then `reason`.
Error Refusal(const llama_model* model, const std::string& reason);

}  // namespace kvkeep
