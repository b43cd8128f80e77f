#include "lib/store/disk/record.h"

#include <xxhash.h>

#include <bit>
#include <cstring>

#include "lib/base/check.h"

namespace kvkeep::disk {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kLengthBits = 24;

// The stored layouts. They have no padding, and their seeds keep one kind from passing for the
// other.
struct PackedBlock {
  static constexpr uint64_t kSeed = 1;

  uint64_t checksum;
  Digest id;
  OwnerTag owner;
  std::array<uint8_t, 48> seal;
  int64_t used_at_ms;
  int64_t recency;
  std::array<char, kMaxNumericsIdBytes> numerics_id;
  std::array<uint64_t, kMaxExtents> extents;  // Address, then length; a 0 ends the list.
};

struct PackedSecret {
  static constexpr uint64_t kSeed = 2;

  uint64_t checksum;
  Digest name;
  int64_t generation;
  uint64_t value_bytes;
  std::array<char, 200> value;
};

template <typename Packed>
uint64_t ChecksumOf(const Packed& packed) {
  return Checksum(std::as_bytes(std::span(&packed, 1)).subspan(sizeof packed.checksum),
                  Packed::kSeed);
}

template <typename Packed>
RecordBytes WithChecksum(Packed packed) {
  packed.checksum = ChecksumOf(packed);
  return std::bit_cast<RecordBytes>(packed);
}

// Far below overflow, so that counting on from any stored value is safe.
bool IsCounter(int64_t value) { return value >= 0 && value < int64_t{1} << 62; }

}  // namespace

int64_t BlockRecord::pages() const {
  int64_t total = 0;
  for (const Extent& extent : extents) total += extent.pages;
  return total;
}

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

RecordBytes Encode(const BlockRecord& record) {
  KVKEEP_CHECK(record.extents.size() <= kMaxExtents);
  PackedBlock packed{.id = record.name.id,
                     .owner = record.name.owner,
                     .seal = record.seal,
                     .used_at_ms = record.used_at.time_since_epoch().count(),
                     .recency = record.recency};
  record.numerics_id.copy(packed.numerics_id.data(), kMaxNumericsIdBytes);
  for (size_t i = 0; i < record.extents.size(); ++i) {
    const Extent& extent = record.extents[i];
    packed.extents[i] = static_cast<uint64_t>(extent.address) << kLengthBits | extent.pages;
  }
  return WithChecksum(packed);
}

RecordBytes Encode(const SecretRecord& record) {
  PackedSecret packed{
      .name = record.name, .generation = record.generation, .value_bytes = record.value.size()};
  record.value.copy(packed.value.data(), kMaxSecretRecordBytes);
  return WithChecksum(packed);
}

std::optional<BlockRecord> DecodeBlockRecord(const RecordBytes& bytes) {
  const auto packed = std::bit_cast<PackedBlock>(bytes);
  if (packed.checksum != ChecksumOf(packed) || !IsCounter(packed.recency)) return std::nullopt;
  const char* id = packed.numerics_id.data();
  BlockRecord record{.name = {packed.owner, packed.id},
                     .used_at = WallTime(std::chrono::milliseconds(packed.used_at_ms)),
                     .seal = packed.seal,
                     .recency = packed.recency,
                     .numerics_id = std::string(id, strnlen(id, kMaxNumericsIdBytes))};
  for (const uint64_t extent : packed.extents) {
    const int64_t pages = extent % (uint64_t{1} << kLengthBits);
    if (pages == 0) break;
    record.extents.push_back({static_cast<int64_t>(extent >> kLengthBits), pages});
  }
  if (record.pages() * kPageBytes > kMaxPayloadBytes) return std::nullopt;
  return record;
}

std::optional<SecretRecord> DecodeSecretRecord(const RecordBytes& bytes) {
  const auto packed = std::bit_cast<PackedSecret>(bytes);
  if (packed.checksum != ChecksumOf(packed) || !IsCounter(packed.generation) ||
      packed.value_bytes > kMaxSecretRecordBytes) {
    return std::nullopt;
  }
  return SecretRecord{packed.name, packed.generation, {packed.value.data(), packed.value_bytes}};
}

}  // namespace kvkeep::disk
