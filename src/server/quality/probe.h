// A short measurement, for use at start-up: two chunks of 512 tokens. The 16-bit predictions are
// kept, so that each setting costs one pass, and a setting that was tried before costs none.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/quality/formats.h"
#include "server/quality/loss.h"
#include "server/quality/progress.h"
#include "server/quality/text.h"

namespace kvkeep::quality {

// What is measured, and on what.
struct Subject {
  ExecutorFactory create_executor;
  Text text;  // At least Probe::kChunks * Probe::kChunkTokens tokens.
  Progress progress;
  bool recall_only = false;  // An assessment that is not remembered then fails.
};

class Probe {
 public:
  static constexpr int32_t kChunks = 2;
  static constexpr int32_t kChunkTokens = 512;  // Or the model's context, if that is less.

  // Borrows `subject`.
  static Result<Probe> Create(const Subject& subject);

  // On the first `chunks` chunks.
  Result<Loss> Measure(const Formats& formats, int32_t chunks = kChunks);

  const Loss& reference_loss() const { return reference_loss_; }

 private:
  explicit Probe(const Subject& subject) : subject_(&subject) {}

  // Shows `visit` the logits of each scored position of a chunk, and the token that follows.
  template <typename Visit>
  Status RunChunk(Executor& executor, int32_t index, const Visit& visit);

  const Subject* subject_;
  int32_t chunk_tokens_ = 0;
  int32_t passes_ = 0;
  std::vector<std::vector<Prediction>> reference_;  // [chunk][scored position]
  Loss reference_loss_;
  std::map<std::string, std::vector<Loss>> losses_;  // [setting][chunk]
};

}  // namespace kvkeep::quality
