// A GGUF model's tokenizer and chat template, loaded without its weights.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "kvkeep/result.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

struct VocabularyFile {
  std::shared_ptr<const llama_model> model;  // Which `vocabulary` borrows.
  Vocabulary vocabulary;
  int32_t trained_context = 0;  // In tokens.
};

// It takes models that kvkeep cannot serve, too.
Result<VocabularyFile> LoadVocabulary(const std::filesystem::path& gguf);

}  // namespace kvkeep
