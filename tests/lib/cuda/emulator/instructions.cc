// The GPU's instructions, element by element as the PTX manual defines them.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "lib/base/check.h"
#include "lib/cuda/ptx.cuh"
#include "thread_block.h"

namespace {

using kvkeep::cuda::emulator::RunInWarp;
using Lanes = std::span<void* const, 32>;
using HalfPair = std::array<_Float16, 2>;

constexpr size_t kChunkBytes = 16;

template <typename Operands>
Operands& Of(Lanes lanes, size_t lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

// Element 0 or 1 of a word. From a table, since the compiler's conversion is a slow call.
float HalfOf(uint32_t pair, size_t element) {
  static const std::vector<float> values = [] {
    std::vector<float> all(1 << 16);
    for (size_t i = 0; i < all.size(); ++i) all[i] = std::bit_cast<_Float16>(uint16_t(i));
    return all;
  }();
  return values[pair >> (16 * element) & 0xffff];
}

bool IsAligned(const uint4* chunk) { return reinterpret_cast<uintptr_t>(chunk) % kChunkBytes == 0; }

void CheckSharedChunk(const uint4* chunk) {
  const std::span<const uint4> shared = kvkeep::cuda::emulator::SharedChunks();
  KVKEEP_CHECK(IsAligned(chunk) && chunk >= shared.data() && chunk < shared.data() + shared.size());
}

struct LoadOperands {
  uint32_t* words;
  const uint4* row;
};

template <bool kTransposed>
void LoadInWarp(Lanes lanes) {
  for (size_t matrix = 0; matrix < 4; ++matrix) {
    uint16_t elements[8][8];
    for (size_t row = 0; row < 8; ++row) {
      const uint4* from = Of<LoadOperands>(lanes, 8 * matrix + row).row;
      CheckSharedChunk(from);
      std::memcpy(elements[row], from, kChunkBytes);
    }
    for (size_t lane = 0; lane < 32; ++lane) {
      const auto at = [&](size_t i) -> uint32_t {
        const size_t column = lane % 4 * 2 + i;
        return kTransposed ? elements[column][lane / 4] : elements[lane / 4][column];
      };
      Of<LoadOperands>(lanes, lane).words[matrix] = at(0) | at(1) << 16;
    }
  }
}

struct ProductOperands {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

// Sums in double and rounds once. The manual leaves the order and the rounding to the hardware.
void MultiplyInWarp(Lanes lanes) {
  double a[16][16];
  double b[16][8];
  for (size_t lane = 0; lane < 32; ++lane) {
    const auto& operands = Of<ProductOperands>(lanes, lane);
    const size_t group = lane / 4;
    const size_t in_group = lane % 4;
    for (size_t i = 0; i < 8; ++i) {
      const size_t row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][in_group * 2 + i % 2 + (i >= 4 ? 8 : 0)] = HalfOf(operands.a[i / 2], i % 2);
    }
    for (size_t i = 0; i < 4; ++i) {
      b[in_group * 2 + i % 2 + (i >= 2 ? 8 : 0)][group] = HalfOf(operands.b[i / 2], i % 2);
    }
  }
  double sums[16][8] = {};
  for (size_t row = 0; row < 16; ++row) {
    for (size_t k = 0; k < 16; ++k) {
      for (size_t column = 0; column < 8; ++column) sums[row][column] += a[row][k] * b[k][column];
    }
  }
  for (size_t i = 0; i < size_t{32} * 4; ++i) {
    const size_t lane = i / 4;
    float& c = Of<ProductOperands>(lanes, lane).c[i % 4];
    c = static_cast<float>(c + sums[lane / 4 + (i % 4 >= 2 ? 8 : 0)][lane % 4 * 2 + i % 2]);
  }
}

struct ShuffleOperands {
  float value;
  int lane_mask;
  float result;
};

}  // namespace

void __syncwarp() {
  RunInWarp([](Lanes) {}, nullptr);
}

float __shfl_xor_sync(unsigned mask, float value, int lane_mask) {
  KVKEEP_CHECK(mask == ~0U);
  ShuffleOperands operands{value, lane_mask, 0};
  RunInWarp(
      [](Lanes lanes) {
        for (size_t lane = 0; lane < 32; ++lane) {
          auto& own = Of<ShuffleOperands>(lanes, lane);
          own.result = Of<ShuffleOperands>(lanes, lane ^ own.lane_mask).value;
        }
      },
      &operands);
  return operands.result;
}

// Unlike the prmt instruction, it ignores the fourth bit of each selector.
uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> (4 * i) & 7) * 8 & 0xff) << (8 * i);
  return result;
}

namespace kvkeep::cuda::ptx {

uint4* SharedMemory() { return emulator::SharedChunks().data(); }

void CopyAsync(uint4* to, const uint4* from) {
  CheckSharedChunk(to);
  KVKEEP_CHECK(IsAligned(from));
  std::memset(to, 0xff, kChunkBytes);
  emulator::CopyGroups().back().push_back({to, from});
}

void CommitCopies() { emulator::CopyGroups().emplace_back(); }

void AwaitCopiesBut(size_t latest) {
  for (auto& groups = emulator::CopyGroups(); groups.size() > latest + 1; groups.pop_front()) {
    for (const auto& [to, from] : groups.front()) *to = *from;
  }
}

void LoadMatrices(uint32_t (&words)[4], const uint4* row) {
  LoadOperands operands{words, row};
  RunInWarp(LoadInWarp<false>, &operands);
}

void LoadTransposed(uint32_t (&words)[4], const uint4* row) {
  LoadOperands operands{words, row};
  RunInWarp(LoadInWarp<true>, &operands);
}

void MultiplyAdd(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  ProductOperands operands{c, a, {b0, b1}};
  RunInWarp(MultiplyInWarp, &operands);
}

uint32_t PackHalves(float low, float high) {
  return std::bit_cast<uint32_t>(HalfPair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

float HalfToFloat(uint16_t half) { return HalfOf(half, 0); }

uint16_t FloatToBFloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t SubtractHalves(uint32_t from, uint32_t pair) {
  return PackHalves(HalfOf(from, 0) - HalfOf(pair, 0), HalfOf(from, 1) - HalfOf(pair, 1));
}

float Exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace kvkeep::cuda::ptx
