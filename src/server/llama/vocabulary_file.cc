#include "server/llama/vocabulary_file.h"

#include <charconv>
#include <string>
#include <utility>

#include "server/llama/model_file.h"

namespace kvkeep {

Result<VocabularyFile> LoadVocabulary(const std::filesystem::path& gguf) {
  Result<llama_model_ptr> model = OpenVocabulary(gguf);
  if (!model) return Fail(model.error());
  // llama.cpp has not read the model's own settings.
  const std::string text = ArchitectureValue(model->get(), "context_length").value_or("");
  int32_t context = INT32_MAX;
  std::from_chars(text.data(), text.data() + text.size(), context);
  const Vocabulary vocabulary(model->get());
  return VocabularyFile{std::move(*model), vocabulary, context};
}

}  // namespace kvkeep
