// A sampler's passes over the whole vocabulary, on the calling thread. A logit that is NaN counts
// as minus infinity. Thread-safe.
#pragma once

#include <cstdint>
#include <span>

namespace kvkeep::kernels {

// The first of the largest. `logits` is not empty.
int64_t IndexOfLargest(std::span<const float> logits);

// weights[i] = e^((logits[i] - highest) / temperature), or 0 if the difference is NaN. Returns
// their sum. No logit is above `highest`, and `temperature` is above 0.
float WeighLogits(std::span<const float> logits, float highest, float temperature, float* weights);

}  // namespace kvkeep::kernels
