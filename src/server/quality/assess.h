// What start-up asks about a lossy setting: its loss, or the smallest within a bound. Each answer
// is measured once for a model, and remembered.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/digest.h"
#include "server/quality/formats.h"
#include "server/quality/loss.h"
#include "server/quality/text.h"

namespace kvkeep::quality {

inline constexpr double kDefaultFitKl = 0.01;
// Unless the user sets a bound, a setting above the first gets a warning, and above the second a
// refusal.
inline constexpr double kWarningKl = 0.05;
inline constexpr double kRefusalKl = 0.25;

// What is measured, and on what.
struct Subject {
  ExecutorFactory create_executor;
  Text text;  // At least Probe::kChunks * Probe::kChunkTokens tokens.
  Progress progress;
  bool recall_only = false;  // An assessment that is not remembered then fails.
};

// A short measurement, for use at start-up: two chunks of 512 tokens. The 16-bit predictions are
// kept, so that each setting costs one pass, and a setting that was tried before costs none.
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

struct Measurement {
  Formats formats;  // One for each layer.
  double kl = 0;
  double top_token_agreement = 0;
  double perplexity = 0;
  double reference_perplexity = 0;  // With 16-bit KV.

  bool operator==(const Measurement&) const = default;
};

// Records are under `quality/` in kvkeep's home folder. `key` covers all that the measurement
// depends on. A record that is absent, damaged or of another version gives nothing.
std::optional<Measurement> Recall(const Digest& key);
Status Remember(const Digest& key, const Measurement& measurement);

struct Assessment {
  Measurement measurement;
  bool recalled = false;  // Not measured now.
  Status stored;          // A failure means only that it will be measured again.
};

Result<Assessment> AssessSetting(const Subject& subject, const Formats& formats);
Result<Assessment> AssessFit(const Subject& subject, double max_kl);

enum class Verdict { kServe, kWarn, kRefuse };

// A model that predicts the text hardly better than chance, as one with random weights does, has
// nothing to wreck: only `max_kl` refuses it.
Verdict Judge(const Measurement& measurement, std::optional<double> max_kl, int32_t vocab_size);

}  // namespace kvkeep::quality
