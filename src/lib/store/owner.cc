#include "lib/store/owner.h"

#include <algorithm>
#include <string_view>

#include "lib/store/cipher.h"

namespace kvkeep {
namespace {

constexpr int64_t kSealVersion = 1;

// Each use of a secret has a key of its own, so that what a store sees of one reveals no other.
Digest Derive(const Digest& secret, std::string_view purpose) {
  return Hasher().Add("secret", secret).Add("purpose", purpose).Finish();
}

// Binds a sealed block to its key, so that it opens under no other name and at no other age.
Digest SealContext(const BlockKey& key, WallTime used_at) {
  return Hasher()
      .Add("version", kSealVersion)
      .Add("key", key)
      .Add("used_at", used_at.time_since_epoch().count())
      .Finish();
}

}  // namespace

Owner::Owner(const Digest& tenant_name, const Digest& secret, const CacheOwner& cache_owner)
    : tenant_name_(tenant_name),
      id_(cache_owner.id),
      quota_bytes_(cache_owner.quota_bytes),
      tag_(TagOf(secret)),
      keys_{Derive(secret, "tenant"), Derive(secret, "naming"), Derive(secret, "cipher")} {}

Owner::~Owner() { Wipe(std::as_writable_bytes(std::span(&keys_, 1))); }

OwnerTag Owner::TagOf(const Digest& secret) {
  OwnerTag tag;
  std::copy_n(Derive(secret, "tag").begin(), tag.size(), tag.begin());
  return tag;
}

BlockName Owner::NameOf(const BlockKey& key) const {
  return {tag_, Hasher().Add("naming", keys_.naming).Add("key", key).Finish()};
}

StoredBlock Owner::SealBlock(const BlockKey& key, WallTime used_at, std::span<const std::byte> page,
                             std::span<std::byte> buffer) const {
  return {.name = NameOf(key),
          .used_at = used_at,
          .seal = Encrypt(keys_.cipher, SealContext(key, used_at), page, buffer),
          .payload = buffer};
}

bool Owner::OpenBlock(const BlockKey& key, const StoredBlock& block,
                      std::span<std::byte> page) const {
  return Decrypt(keys_.cipher, SealContext(key, block.used_at), block.seal, block.payload, page);
}

}  // namespace kvkeep
