// How keys and values are stored. Plain values; needs only the standard library.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace kvkeep {

// All but kF16 are lossy, and keep a 16-bit scale beside each head's vector.
enum class KvType : uint8_t {
  kF16,
  kFp8,  // E4M3.
  kInt8,
  kInt4,
};

// A quantised vector's size is a multiple of the first, and at most the second.
inline constexpr int32_t kQuantisedDimMultiple = 16;
inline constexpr int32_t kMaxQuantisedDim = 1024;

// What one head's vector takes, without its scale and with it.
constexpr int64_t CodeBytes(KvType type, int64_t dim) {
  if (type == KvType::kF16) return 2 * dim;
  return type == KvType::kInt4 ? dim / 2 : dim;
}
constexpr int64_t VectorBytes(KvType type, int64_t dim) {
  return CodeBytes(type, dim) + (type == KvType::kF16 ? 0 : 2);
}

struct KvFormat {
  KvType keys = KvType::kF16;
  KvType values = KvType::kF16;

  constexpr bool quantised() const { return keys != KvType::kF16 || values != KvType::kF16; }

  bool operator==(const KvFormat&) const = default;
};

// For messages: what ParseKvFormat accepts.
inline constexpr std::string_view kKvFormatSyntax =
    "auto, f16, fp8, int8, int4, or a key/value pair such as int8/int4";

// In any letter case. "auto" is f16, and "fp16", "float16" and "fp8_e4m3" are understood too.
std::optional<KvFormat> ParseKvFormat(std::string_view text);

// Such as "int8" or "int8/int4".
std::string KvFormatName(KvFormat format);

}  // namespace kvkeep
