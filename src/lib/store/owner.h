// A tenant between two erasures: the keys that its current secret gives. They name its blocks in
// every tier and encrypt them outside the process, so replacing the secret erases them all.
// Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <span>

#include "lib/cache/block.h"
#include "lib/store/block_store.h"

namespace kvkeep {

class Owner {
 public:
  Owner(const Digest& tenant_name, const Digest& secret, const CacheOwner& cache_owner);
  Owner(const Owner&) = delete;
  Owner& operator=(const Owner&) = delete;
  ~Owner();

  static OwnerTag TagOf(const Digest& secret);

  const Digest& tenant_name() const { return tenant_name_; }
  CacheOwner cache_owner() const { return {id_, quota_bytes_}; }
  void set_quota_bytes(int64_t bytes) { quota_bytes_ = bytes; }
  const OwnerTag& tag() const { return tag_; }

  // For RootKey.
  const Digest& tenant_key() const { return keys_.tenant; }

  // Stores never see a block's key: with a parent's key and its child's, anyone could test guesses
  // at the tokens between them.
  BlockName NameOf(const BlockKey& key) const;

  // Encrypts `page` into `buffer`, which the result then points to.
  StoredBlock SealBlock(const BlockKey& key, WallTime used_at, std::span<const std::byte> page,
                        std::span<std::byte> buffer) const;

  // False unless `block` is exactly what SealBlock made for this key.
  bool OpenBlock(const BlockKey& key, const StoredBlock& block, std::span<std::byte> page) const;

  // A retired owner's secret has been replaced. Nothing more may be cached under it.
  bool retired() const { return retired_; }
  void Retire() { retired_ = true; }

 private:
  struct Keys {
    Digest tenant;
    Digest naming;
    Digest cipher;
  };

  const Digest tenant_name_;
  const uint32_t id_;
  std::atomic<int64_t> quota_bytes_;
  const OwnerTag tag_;
  Keys keys_;
  std::atomic<bool> retired_ = false;
};

}  // namespace kvkeep
