// Kernels over one row of floats, on the calling thread: the small steps of a transformer layer,
// and sampling. `output` may be one of the inputs, and overlaps them in no other way. Thread-safe.
#pragma once

#include <cstdint>
#include <span>

namespace kvkeep::kernels {

void AddRows(const float* left, const float* right, int64_t size, float* output);
void MultiplyRows(const float* left, const float* right, int64_t size, float* output);
void ScaleRow(const float* input, float factor, int64_t size, float* output);

enum class Activation : uint8_t { kSilu, kSigmoid, kSoftplus, kRelu };
void Activate(Activation activation, const float* input, int64_t size, float* output);

// gate / (1 + e^-gate) * up.
void SwiGlu(const float* gate, const float* up, int64_t size, float* output);

// input / sqrt(mean of its squares + epsilon).
void RmsNorm(const float* input, int64_t size, float epsilon, float* output);

// input / max(sqrt(sum of its squares), epsilon).
void L2Norm(const float* input, int64_t size, float epsilon, float* output);

// RoPE on an even number of channels: output[i] = input[i] * cosines[i] + input[partner] *
// sines[i]. Partners are neighbours if `interleaved`, and else half of `size` apart.
void Rotate(const float* input, const float* cosines, const float* sines, int64_t size,
            bool interleaved, float* output);

// A sampler's passes over the whole vocabulary. A logit that is NaN counts as minus infinity.

// The first of the largest. `logits` is not empty.
int64_t IndexOfLargest(std::span<const float> logits);

// weights[i] = e^((logits[i] - highest) / temperature), or 0 if the difference is NaN. Returns
// their sum. No logit is above `highest`, and `temperature` is above 0.
float WeighLogits(std::span<const float> logits, float highest, float temperature, float* weights);

}  // namespace kvkeep::kernels
