#include "lib/store/disk/secret_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <utility>

namespace kvkeep::disk {
namespace {

// Keeps the later of `record` and any other of its name. A new name gets `slot` if that is vacant.
void Merge(const SecretRecord& record, size_t slot, std::vector<SecretRecord>& records,
           std::map<Digest, int64_t>& slots) {
  if (record.generation == 0) return;
  if (slot < records.size() && records[slot].generation > 0) slot = records.size();
  slot = slots.try_emplace(record.name, slot).first->second;
  records.resize(std::max(records.size(), slot + 1));
  if (record.generation > records[slot].generation) records[slot] = record;
}

}  // namespace

int64_t SecretFiles::Load() {
  // Starting from memory restores the secrets if the files were deleted under us.
  std::vector<SecretRecord> records = records_;
  std::map<Digest, int64_t> slots = slots_;
  int64_t damaged = 0;
  size_t shortest = kMaxRecords;
  for (const int role : kSecretRoles) {
    const std::vector<RecordBytes> copy = ReadCopy(role);
    shortest = std::min(shortest, copy.size());
    for (size_t slot = 0; slot < copy.size(); ++slot) {
      const std::optional<SecretRecord> record = DecodeSecretRecord(copy[slot]);
      if (record) Merge(*record, slot, records, slots);
      damaged += record ? 0 : 1;
    }
  }
  const std::scoped_lock lock(mutex_);
  records_ = std::move(records);
  slots_ = std::move(slots);
  return damaged + (shortest < records_.size() ? records_.size() - shortest : 0);
}

Status SecretFiles::Trim() {
  for (const int role : kSecretRoles) {
    if (Status cut = folder_.file(role).ShrinkTo(pages() / 2 * kPageBytes); !cut) return cut;
  }
  return {};
}

Status SecretFiles::Repair() {
  return RepairCopy(kSecretRoles[0]).and_then([&] { return RepairCopy(kSecretRoles[1]); });
}

std::string SecretFiles::Get(const Digest& name) const {
  const std::scoped_lock lock(mutex_);
  const auto slot = slots_.find(name);
  return slot == slots_.end() ? std::string() : records_[slot->second].value;
}

std::map<Digest, std::string> SecretFiles::All() const {
  const std::scoped_lock lock(mutex_);
  std::map<Digest, std::string> all;
  for (const auto& [name, slot] : slots_) all[name] = records_[slot].value;
  return all;
}

int64_t SecretFiles::PagesLacking(const Digest& name) const {
  return slots_.contains(name) ? 0 : 2 * PagesOfOneFile(std::ssize(records_) + 1) - pages();
}

Status SecretFiles::Set(const Digest& name, std::string_view value) {
  if (!slots_.contains(name)) {
    if (records_.size() >= kMaxRecords) {
      return Fail(ErrorCode::kUnsupported,
                  fmt::format("a disk cache holds at most {} secrets", kMaxRecords));
    }
    const std::scoped_lock lock(mutex_);
    slots_.emplace(name, records_.size());
    records_.push_back({.name = name});
  }
  const int64_t slot = slots_.at(name);
  // The generation advances on failure too, so that memory is never older than a copy.
  const SecretRecord record{name, ++records_[slot].generation, std::string(value)};
  for (const int role : kSecretRoles) {
    if (Status written = WriteCopy(role, slot, record); !written) return written;
  }
  // Readers see the new value only once both copies are durable.
  const std::scoped_lock lock(mutex_);
  records_[slot] = record;
  return {};
}

int64_t SecretFiles::PagesOfOneFile(int64_t records) {
  return std::max<int64_t>(PagesFor(records * kRecordBytes), 1);
}

std::vector<RecordBytes> SecretFiles::ReadCopy(int role) const {
  const File& file = folder_.file(role);
  std::vector<RecordBytes> copy(std::min(file.size_bytes() / kRecordBytes, kMaxRecords));
  // What cannot be read stays zero, and fails its checksum.
  std::ignore = file.Read(0, std::as_writable_bytes(std::span(copy)));
  return copy;
}

Status SecretFiles::RepairCopy(int role) {
  if (Status created = folder_.Create(role); !created) return created;
  const std::vector<RecordBytes> copy = ReadCopy(role);
  for (size_t slot = 0; slot < pages() / 2 * kRecordsPerPage; ++slot) {
    const RecordBytes wanted = Encode(slot < records_.size() ? records_[slot] : SecretRecord{});
    if (slot < copy.size() && copy[slot] == wanted) continue;
    if (Status written = folder_.file(role).Write(slot * kRecordBytes, wanted); !written) {
      return written;
    }
  }
  return folder_.Sync();
}

Status SecretFiles::WriteCopy(int role, int64_t slot, const SecretRecord& record) {
  File& file = folder_.file(role);
  if (file.size_bytes() < pages() / 2 * kPageBytes) {
    if (Status extended = RepairCopy(role); !extended) return extended;
  }
  return file.Write(slot * kRecordBytes, Encode(record)).and_then([&] { return file.Sync(); });
}

}  // namespace kvkeep::disk
