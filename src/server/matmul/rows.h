// The small steps of a transformer layer, each on one row of floats and on the calling thread.
// `output` may be one of the inputs, and overlaps them in no other way. Thread-safe.
#pragma once

#include <cstdint>

namespace kvkeep::kernels {

void AddRows(const float* left, const float* right, int64_t size, float* output);
void MultiplyRows(const float* left, const float* right, int64_t size, float* output);

// gate / (1 + e^-gate) * up.
void SwiGlu(const float* gate, const float* up, int64_t size, float* output);

// input / sqrt(mean of its squares + epsilon).
void RmsNorm(const float* input, int64_t size, float epsilon, float* output);

// RoPE on an even number of channels: output[i] = input[i] * cosines[i] + input[partner] *
// sines[i]. Partners are neighbours if `interleaved`, and else half of `size` apart.
void Rotate(const float* input, const float* cosines, const float* sines, int64_t size,
            bool interleaved, float* output);

}  // namespace kvkeep::kernels
