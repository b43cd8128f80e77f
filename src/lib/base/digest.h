// BLAKE2b-256 over tagged, length-prefixed fields, so that no two lists of fields collide.
#pragma once

#include <sodium/crypto_generichash_blake2b.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

namespace kvkeep {

using Digest = std::array<uint8_t, 32>;

// For hash tables: a digest's first bytes are already uniform.
struct DigestHash {
  size_t operator()(const Digest& digest) const {
    size_t value = 0;
    std::memcpy(&value, digest.data(), sizeof value);
    return value;
  }
};

class Hasher {
 public:
  Hasher();

  Hasher& Add(std::string_view tag, std::span<const std::byte> value);
  Hasher& Add(std::string_view tag, std::string_view value);
  Hasher& Add(std::string_view tag, const Digest& value);
  Hasher& Add(std::string_view tag, int64_t value);

  Digest Finish();

 private:
  void AddWithLength(std::span<const std::byte> bytes);

  crypto_generichash_blake2b_state state_{};
};

std::string ToHex(std::span<const uint8_t> bytes);

}  // namespace kvkeep
