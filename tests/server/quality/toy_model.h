// A model over bytes whose losses are known. It keeps its tokens in the pages, and predicts what
// followed the first earlier occurrence of its last kMatchTokens tokens.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/executor.h"
#include "server/quality/formats.h"
#include "server/quality/text.h"

namespace kvkeep::quality {

class ToyModel final : public Executor {
 public:
  static constexpr int32_t kVocabSize = 128;
  static constexpr int32_t kLayers = 4;
  static constexpr int32_t kMatchTokens = 20;
  static constexpr float kConfidence = 8;  // The predicted token's logit. Others have 0.

  struct Options {
    Formats formats = {{}};  // Each layer with int4 keys adds 1 to the logit of token 0.
    int32_t window = INT32_MAX;
    std::string identity = "toy";
    std::string kv_constants;
    int64_t* computed_tokens = nullptr;
  };

  explicit ToyModel(Options options);

  const ModelInfo& info() const override { return info_; }
  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override;

 private:
  std::vector<float> Predict(std::string_view context) const;

  Options options_;
  ModelInfo info_;
  std::vector<std::vector<float>> logits_;
};

std::vector<Token> ByteTokens(std::string_view text);

// The same 50 random letters, over and over.
Text PeriodicText(int32_t tokens);

}  // namespace kvkeep::quality
