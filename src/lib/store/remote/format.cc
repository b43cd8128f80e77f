#include "lib/store/remote/format.h"

#include <fmt/format.h>
#include <sodium/utils.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <tuple>

namespace kvkeep::remote {
namespace {

constexpr int kVersion = 1;
constexpr std::array<char, 4> kMagic = {'K', 'V', 'K', kVersion};

struct Header {
  std::array<char, 4> magic;
  uint32_t payload_bytes;
  int64_t used_at_ms;
  decltype(StoredBlock::seal) seal;
};
static_assert(sizeof(Header) == kHeaderBytes && std::endian::native == std::endian::little);

// Reads what it can. The caller checks by writing it out again.
void ReadHex(std::string_view text, size_t at, std::span<uint8_t> bytes) {
  if (at + 2 * bytes.size() > text.size()) return;
  std::ignore = sodium_hex2bin(bytes.data(), bytes.size(), &text[at], 2 * bytes.size(), nullptr,
                               nullptr, nullptr);
}

}  // namespace

std::chrono::milliseconds TimeLeft(WallTime used_at, std::chrono::milliseconds ttl) {
  if (ttl.count() <= 0) return kLongestExpiry;
  ttl = std::min(ttl, kLongestExpiry);
  const WallTime now = WallNow();
  // The stored time may be anything, so it is clamped before any arithmetic.
  return std::clamp(used_at, now - ttl, now) + ttl - now;
}

std::string BlockPrefix() { return fmt::format("kvkeep:{}:block:", kVersion); }

std::string OwnerPrefix(const OwnerTag& owner) { return BlockPrefix() + ToHex(owner) + ":"; }

std::string BlockKey(const BlockName& name) { return OwnerPrefix(name.owner) + ToHex(name.id); }

std::string SecretPrefix() { return fmt::format("kvkeep:{}:secret:", kVersion); }

std::string SecretKey(const Digest& name) { return SecretPrefix() + ToHex(name); }

std::string QuotaKey(const OwnerTag& owner) {
  return fmt::format("kvkeep:{}:quota:{}", kVersion, ToHex(owner));
}

std::string OwnersKey(const Digest& group) {
  return fmt::format("kvkeep:{}:owners:{}", kVersion, ToHex(group));
}

std::string NumericsKey() { return fmt::format("kvkeep:{}:numerics", kVersion); }

std::optional<BlockName> ParseBlockKey(std::string_view key) {
  BlockName name;
  const size_t owner_at = BlockPrefix().size();
  ReadHex(key, owner_at, name.owner);
  ReadHex(key, owner_at + 2 * name.owner.size() + 1, name.id);
  return BlockKey(name) == key ? std::optional(name) : std::nullopt;
}

std::optional<Digest> ParseSecretKey(std::string_view key) {
  Digest name{};
  ReadHex(key, SecretPrefix().size(), name);
  return SecretKey(name) == key ? std::optional(name) : std::nullopt;
}

std::optional<OwnerTag> ParseOwner(std::string_view hex) {
  OwnerTag owner{};
  ReadHex(hex, 0, owner);
  return ToHex(owner) == hex ? std::optional(owner) : std::nullopt;
}

std::string EncodeHeader(const StoredBlock& block) {
  const Header header{kMagic, static_cast<uint32_t>(block.payload.size()),
                      block.used_at.time_since_epoch().count(), block.seal};
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

std::optional<BlockHeader> DecodeHeader(std::string_view value) {
  Header header{};
  if (value.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, value.data(), sizeof header);
  if (header.magic != kMagic) return std::nullopt;
  return BlockHeader{header.payload_bytes, WallTime(std::chrono::milliseconds(header.used_at_ms)),
                     header.seal};
}

std::optional<StoredBlock> DecodeBlock(const BlockName& name, std::string_view value) {
  const std::optional<BlockHeader> header = DecodeHeader(value);
  if (!header || kHeaderBytes + header->payload_bytes != std::ssize(value)) return std::nullopt;
  return StoredBlock{name, header->used_at, header->seal,
                     std::as_bytes(std::span(value).subspan(kHeaderBytes))};
}

}  // namespace kvkeep::remote
