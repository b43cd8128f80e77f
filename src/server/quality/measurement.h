// A setting's measured loss, and its record under `quality/` in kvkeep's home folder.
#pragma once

#include <optional>

#include "lib/base/digest.h"
#include "server/quality/formats.h"

namespace kvkeep::quality {

struct Measurement {
  Formats formats;  // One for each layer.
  double kl = 0;
  double top_token_agreement = 0;
  double perplexity = 0;
  double reference_perplexity = 0;  // With 16-bit KV.

  bool operator==(const Measurement&) const = default;
};

// `key` covers all that the measurement depends on. A record that is absent, damaged or of another
// version gives nothing.
std::optional<Measurement> Recall(const Digest& key);
Status Remember(const Digest& key, const Measurement& measurement);

}  // namespace kvkeep::quality
