// Runs a model on a text with each of several KV settings, for `kvkeep quality`. Errors name the
// program's flags.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/layout.h"
#include "server/llama/model.h"
#include "server/quality/compare.h"
#include "server/quality/loss.h"
#include "server/quality/retrieval.h"
#include "server/quality/text.h"

namespace kvkeep::quality {

struct SettingResult {
  std::string name;
  Layout layout;
  Loss loss;
  std::optional<Retrieval> retrieval;
};

struct Results {
  std::string model;
  std::string text_file;  // Empty for the built-in text.
  Chunking chunking;
  int32_t retrieval_tokens = 0;         // 0 if retrieval was not measured.
  std::vector<SettingResult> settings;  // The first is 16-bit KV.
};

std::string RenderText(const Results& results);
std::string ToJson(const Results& results);

inline constexpr int32_t kMinChunkTokens = 64;

// Counts that are 0 were not given, and shrink to what the text and the model allow.
struct MeasureOptions {
  std::string model;
  std::string text_file;  // Empty for the built-in text.
  Chunking chunking;
  bool retrieval = true;
  int32_t retrieval_tokens = 0;
  std::vector<std::string> settings;  // The first is f16, which the others are compared with.
  std::function<Result<std::unique_ptr<Executor>>(const std::string& setting)> make_executor;
  int64_t memory_bytes = 0;  // For the weights and the KV together.
  Progress progress;
};

// UTF-8, of up to 32 MiB. A byte order mark is dropped, and line ends become LF. With no file, it
// is the built-in text.
Result<std::string> ReadText(const std::filesystem::path& file);

// The first `max_tokens` of `text`, or all that it has. Its tail is not tokenized.
Result<Text> TokenizeText(const Vocabulary& vocabulary, std::string_view text, int64_t max_tokens);

Result<Results> MeasureSettings(const Model& model, std::string_view content,
                                MeasureOptions options);

}  // namespace kvkeep::quality
