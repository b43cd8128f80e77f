// Each tenant's current secret, and its agreement with the stores that keep a copy. Thread-safe.
//
// Of two secrets the higher generation wins, so an erasure spreads to every store and replica, and
// an old copy that turns up again cannot undo it.
//
// With a shared store, a secret is a lease: it is trusted for kSecretLease after that store last
// confirmed it, since another server may have replaced it meanwhile.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "lib/store/block_store.h"
#include "lib/store/owner.h"

namespace kvkeep {

inline constexpr std::chrono::seconds kSecretLease{30};

struct TenantSecret {
  // Of two secrets the higher wins. A first secret has minus the time when it was made, so that the
  // older one wins; an erasure's has the time itself. Both are in Unix milliseconds.
  int64_t generation = 0;
  Digest value{};

  bool operator==(const TenantSecret&) const = default;
};

class Keyring {
 public:
  // Called, on any thread, when a newer secret has taken an owner's place. It must not call back.
  using RetireListener = std::function<void(std::shared_ptr<const Owner>)>;

  // Whether other servers use a store too. If so it wins a tie, so that they all come to agree.
  enum class Reach { kLocal, kShared };

  // `reach` is the widest of any store.
  Keyring(const Digest& cache_key, const std::map<std::string, int64_t>& quota_bytes_by_tenant,
          Reach reach, std::function<Instant()> now, RetireListener on_retire);

  // Tells this cache key from others, and reveals nothing of it.
  static Digest IdOf(const Digest& cache_key);
  Digest KeyId() const { return IdOf(cache_key_); }

  // The name of a tenant's record. It reveals nothing without the cache key.
  Digest NameOf(std::string_view tenant) const;

  // A record is a secret as stores keep it: encrypted under the cache key, and bound to the name.
  // Nothing if it is empty or damaged, or is another tenant's or under another cache key.
  std::optional<TenantSecret> Open(const Digest& name, std::string_view record) const;

  int64_t QuotaOf(const Digest& name) const;  // 0 is none.
  bool has_quotas() const;
  void SetQuota(std::string_view tenant, int64_t bytes);

  // Of each tenant that has a secret here, by name.
  std::map<Digest, int64_t> Generations() const;
  std::string RecordOf(const Digest& name);

  // The tenants that have a quota, or a quota of 0, and those that have a secret.
  std::set<Digest> KnownNames() const;

  // Nothing if the secret's lease holds at `time`. After it has run out, time is cut into periods
  // as long as a lease, and this names one. What is cached in a period may be reused only in it.
  std::optional<int64_t> UnconfirmedPeriod(const Digest& name, Instant time) const;

  // Changes when the secret or its unconfirmed period does, and not when the first secret is made.
  uint64_t EpochOf(const Digest& name) const;

  // Makes a secret if the tenant has none yet.
  std::shared_ptr<const Owner> Current(const Digest& name);
  std::pair<std::shared_ptr<const Owner>, TenantSecret> CurrentWithSecret(const Digest& name);
  bool Knows(const Digest& name) const;  // Whether the tenant has a secret here.

  // Erases: gives the tenant a new secret. Returns the retired owner, without the listener.
  std::shared_ptr<const Owner> Replace(const Digest& name);

  // While this is on, a tenant that is new here is erased as it is met.
  void set_erasing_all(bool on);

  // Takes the secret in a local store's record, if it wins. False if the record is not whole.
  bool Learn(const Digest& name, std::string_view record);

  // Given the record just read from a store, brings whichever is behind up to date. If the store's
  // secret loses, its blocks are garbage. `on_garbage` hears so before the swap, whose answer may
  // never come.
  Status Sync(const Digest& name, std::string record, BlockStore& store, Reach reach,
              Deadline deadline, const std::function<void(const OwnerTag&)>& on_garbage);

 private:
  struct Entry {
    TenantSecret secret;
    std::shared_ptr<Owner> owner;
    uint64_t epoch = 0;
    bool erasure_unshared = false;  // Replaced here, and no shared store has taken it yet.
    Instant leased_at;
  };

  std::string MakeRecord(const Digest& name, const TenantSecret& secret) const;
  // Returns the secret that wins.
  TenantSecret Merge(const Digest& name, const std::optional<TenantSecret>& stored, Reach reach);

  // The caller holds the lock.
  std::shared_ptr<Owner> Install(const Digest& name, const TenantSecret& secret);
  std::shared_ptr<Owner> Erase(const Digest& name, int64_t past_generation);
  int64_t QuotaLocked(const Digest& name) const;
  Entry& EntryOf(const Digest& name);
  std::optional<int64_t> PeriodOf(const Entry& entry, Instant time) const;

  const Digest cache_key_;
  const Reach reach_;
  const std::function<Instant()> now_;
  const RetireListener on_retire_;
  mutable std::mutex mutex_;
  std::map<Digest, int64_t> quota_bytes_;
  std::map<Digest, Entry> entries_;
  uint32_t next_owner_id_ = 0;
  bool erasing_all_ = false;
};

}  // namespace kvkeep
