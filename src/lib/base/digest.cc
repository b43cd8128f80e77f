#include "lib/base/digest.h"

#include <sodium.h>

#include <bit>

#include "lib/base/check.h"

namespace kvkeep {

static_assert(std::endian::native == std::endian::little, "Integers are hashed as little-endian");

Hasher::Hasher() {
  static const int initialized = sodium_init();  // Selects the vector implementation.
  KVKEEP_CHECK(initialized >= 0);
  crypto_generichash_blake2b_init(&state_, nullptr, 0, sizeof(Digest));
}

Hasher& Hasher::Add(std::string_view tag, std::span<const std::byte> value) {
  AddWithLength(std::as_bytes(std::span(tag)));
  AddWithLength(value);
  return *this;
}

Hasher& Hasher::Add(std::string_view tag, std::string_view value) {
  return Add(tag, std::as_bytes(std::span(value)));
}

Hasher& Hasher::Add(std::string_view tag, const Digest& value) {
  return Add(tag, std::as_bytes(std::span(value)));
}

Hasher& Hasher::Add(std::string_view tag, int64_t value) {
  return Add(tag, std::as_bytes(std::span(&value, 1)));
}

Digest Hasher::Finish() {
  Digest digest;
  crypto_generichash_blake2b_final(&state_, digest.data(), digest.size());
  return digest;
}

void Hasher::AddWithLength(std::span<const std::byte> bytes) {
  const uint64_t length = bytes.size();
  crypto_generichash_blake2b_update(&state_, reinterpret_cast<const uint8_t*>(&length),
                                    sizeof length);
  crypto_generichash_blake2b_update(&state_, reinterpret_cast<const uint8_t*>(bytes.data()),
                                    length);
}

std::string ToHex(std::span<const uint8_t> bytes) {
  std::string text(bytes.size() * 2, '\0');
  sodium_bin2hex(text.data(), text.size() + 1, bytes.data(), bytes.size());
  return text;
}

}  // namespace kvkeep
