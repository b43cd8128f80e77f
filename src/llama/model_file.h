// Opens a GGUF model with llama.cpp, and answers questions about it. Thread-safe.
#pragma once

#include <llama-cpp.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

// Maps the weights, as they are in the file, for the CPU. Refuses a kind of model that kvkeep's
// cache cannot serve.
Result<llama_model_ptr> OpenModel(const std::filesystem::path& gguf);

// Reads only the metadata and the tokenizer.
Result<llama_model_ptr> OpenVocabulary(const std::filesystem::path& gguf);

// The files of a model that was opened from `gguf`: several if it is split.
std::vector<std::filesystem::path> ModelFiles(const llama_model* model,
                                              const std::filesystem::path& gguf);

// As text, of which only the start if it is long.
std::optional<std::string> MetadataValue(const llama_model* model, const std::string& key);

std::string Architecture(const llama_model* model);

// The value of `key` below the model's architecture, such as "llama." + key, as text.
std::optional<std::string> ArchitectureValue(const llama_model* model, const std::string& key);

// The error for a model that kvkeep cannot run: names its architecture, then `reason`.
Error Refusal(const llama_model* model, const std::string& reason);

}  // namespace kvkeep
