#include "lib/store/secret_record.h"

#include <array>
#include <cstring>
#include <span>

#include "lib/store/cipher.h"
#include "lib/store/secret_store.h"

namespace kvkeep {
namespace {

// The version is part of the name too, so no release takes another's record for a damaged one.
constexpr uint8_t kVersion = 1;

struct Record {
  uint8_t version = kVersion;
  Seal seal;
  std::array<std::byte, sizeof(TenantSecret)> sealed;
};
static_assert(sizeof(Record) == 89 && sizeof(Record) <= kMaxSecretRecordBytes);

Digest RecordKey(const Digest& cache_key) {
  return Hasher().Add("cache_key", cache_key).Add("purpose", "secrets").Finish();
}

}  // namespace

Digest TenantName(const Digest& cache_key, std::string_view tenant) {
  return Hasher()
      .Add("cache_key", cache_key)
      .Add("version", kVersion)
      .Add("tenant", tenant)
      .Finish();
}

std::string SealSecret(const Digest& cache_key, const Digest& tenant_name,
                       const TenantSecret& secret) {
  Record record{};
  record.seal = Encrypt(RecordKey(cache_key), tenant_name, std::as_bytes(std::span(&secret, 1)),
                        record.sealed);
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

std::optional<TenantSecret> OpenSecret(const Digest& cache_key, const Digest& tenant_name,
                                       std::string_view record) {
  Record fields{};
  if (record.size() != sizeof fields) return std::nullopt;
  std::memcpy(&fields, record.data(), sizeof fields);
  TenantSecret secret;
  if (fields.version != kVersion ||
      !Decrypt(RecordKey(cache_key), tenant_name, fields.seal, fields.sealed,
               std::as_writable_bytes(std::span(&secret, 1)))) {
    return std::nullopt;
  }
  return secret;
}

}  // namespace kvkeep
