// What the kernels' tests share.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "lib/attention/numerics.h"

namespace kvkeep::kernels {

// Runs `body` with the kernels held to each instruction set that this machine has, in turn.
inline void ForEachTarget(const std::function<void()>& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    SCOPED_TRACE(hwy::TargetName(target));
    EXPECT_EQ(TargetName(), hwy::TargetName(target));
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

inline bool TargetFusesMultiplyAdd() {
  return TargetName().starts_with("AVX") || TargetName().starts_with("NEON");
}

// In [-1, 1), and the same with every standard library.
inline std::vector<float> RandomFloats(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() >> 8) * 0x1p-23F - 1;
  return values;
}

inline bool SameBits(std::span<const float> a, std::span<const float> b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size_bytes()) == 0;
}

// Sets every byte to 0xFF, of which any float or half is a NaN. Tests are not optimised, so a loop
// would take longer than the kernels.
inline void Poison(std::span<std::byte> bytes) { std::memset(bytes.data(), 0xFF, bytes.size()); }

// FNV-1a, to record outputs by.
inline uint32_t HashBits(std::span<const float> values) {
  uint32_t hash = 2166136261;
  for (const std::byte byte : std::as_bytes(values)) {
    hash = (hash ^ std::to_integer<uint32_t>(byte)) * 16777619;
  }
  return hash;
}

}  // namespace kvkeep::kernels
