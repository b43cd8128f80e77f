// The fixed-size, checksummed records of the index and the secret files, and addresses in the data
// files. Plain values.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/store/block_store.h"
#include "lib/store/disk/file.h"

namespace kvkeep::disk {

inline constexpr int kDataFiles = 64;
inline constexpr int kMaxExtents = 15;
inline constexpr int64_t kMaxPayloadBytes = int64_t{1} << 30;
inline constexpr size_t kMaxNumericsIdBytes = 16;

// Divides a sector, so that a torn write splits no record.
inline constexpr int64_t kRecordBytes = 256;
inline constexpr int64_t kRecordsPerPage = kPageBytes / kRecordBytes;
using RecordBytes = std::array<std::byte, kRecordBytes>;

// A run of pages in one data file. Addresses in different files are never adjacent.
struct Extent {
  static constexpr int kPageBits = 34;
  static constexpr int64_t Address(int64_t file, int64_t page) { return file << kPageBits | page; }

  int file() const { return address >> kPageBits; }
  int64_t first_page() const { return address - Address(file(), 0); }
  int64_t end() const { return address + pages; }

  int64_t address = 0;
  int64_t pages = 0;
};

struct BlockRecord {
  int64_t pages() const;

  BlockName name;
  WallTime used_at;
  std::array<uint8_t, 48> seal{};
  int64_t recency = 0;  // Higher for blocks that were used later.
  std::string numerics_id;
  std::vector<Extent> extents;  // The payload, in order. None in a vacant record.
};

struct SecretRecord {
  Digest name{};
  int64_t generation = 0;  // Counts the changes to this name; 0 in a vacant record.
  std::string value;
};

uint64_t Checksum(std::span<const std::byte> bytes, uint64_t seed);

RecordBytes Encode(const BlockRecord& record);
RecordBytes Encode(const SecretRecord& record);

// Empty if the record is damaged.
std::optional<BlockRecord> DecodeBlockRecord(const RecordBytes& bytes);
std::optional<SecretRecord> DecodeSecretRecord(const RecordBytes& bytes);

}  // namespace kvkeep::disk
