#include "lib/store/keyring.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "lib/store/cipher.h"

namespace kvkeep {
namespace {

constexpr int kSwapAttempts = 4;

// The version is part of the name too, so no release takes another's record for a damaged one.
constexpr uint8_t kRecordVersion = 1;

struct SealedSecret {
  uint8_t version = kRecordVersion;
  Seal seal;
  std::array<std::byte, sizeof(TenantSecret)> sealed;
};
static_assert(sizeof(SealedSecret) == 89 && sizeof(SealedSecret) <= kMaxSecretRecordBytes);

Digest RecordKey(const Digest& cache_key) {
  return Hasher().Add("cache_key", cache_key).Add("purpose", "secrets").Finish();
}

int64_t UnixMilliseconds() { return WallNow().time_since_epoch().count(); }

}  // namespace

Keyring::Keyring(const Digest& cache_key,
                 const std::map<std::string, int64_t>& quota_bytes_by_tenant, Reach reach,
                 std::function<Instant()> now, RetireListener on_retire)
    : cache_key_(cache_key), reach_(reach), now_(std::move(now)), on_retire_(std::move(on_retire)) {
  for (const auto& [tenant, bytes] : quota_bytes_by_tenant) quota_bytes_[NameOf(tenant)] = bytes;
}

Digest Keyring::IdOf(const Digest& cache_key) {
  return Hasher().Add("cache_key", cache_key).Add("purpose", "id").Finish();
}

Digest Keyring::NameOf(std::string_view tenant) const {
  Hasher hasher;
  hasher.Add("cache_key", cache_key_).Add("version", kRecordVersion);
  return hasher.Add("tenant", tenant).Finish();
}

std::string Keyring::MakeRecord(const Digest& name, const TenantSecret& secret) const {
  SealedSecret record{};
  record.seal =
      Encrypt(RecordKey(cache_key_), name, std::as_bytes(std::span(&secret, 1)), record.sealed);
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

std::optional<TenantSecret> Keyring::Open(const Digest& name, std::string_view record) const {
  SealedSecret fields{};
  if (record.size() != sizeof fields) return std::nullopt;
  std::memcpy(&fields, record.data(), sizeof fields);
  TenantSecret secret;
  const bool whole = fields.version == kRecordVersion &&
                     Decrypt(RecordKey(cache_key_), name, fields.seal, fields.sealed,
                             std::as_writable_bytes(std::span(&secret, 1)));
  return whole ? std::optional(secret) : std::nullopt;
}

int64_t Keyring::QuotaOf(const Digest& name) const {
  const std::scoped_lock lock(mutex_);
  return QuotaLocked(name);
}

void Keyring::SetQuota(std::string_view tenant, int64_t bytes) {
  const Digest name = NameOf(tenant);
  const std::scoped_lock lock(mutex_);
  quota_bytes_[name] = bytes;
  if (entries_.contains(name)) entries_.at(name).owner->set_quota_bytes(bytes);
}

int64_t Keyring::QuotaLocked(const Digest& name) const {
  const auto quota = quota_bytes_.find(name);
  return quota == quota_bytes_.end() ? 0 : quota->second;
}

bool Keyring::has_quotas() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(quota_bytes_, [](const auto& quota) { return quota.second > 0; });
}

std::map<Digest, int64_t> Keyring::Generations() const {
  const std::scoped_lock lock(mutex_);
  std::map<Digest, int64_t> generations;
  for (const auto& [name, entry] : entries_) generations[name] = entry.secret.generation;
  return generations;
}

std::set<Digest> Keyring::KnownNames() const {
  const std::scoped_lock lock(mutex_);
  std::set<Digest> names;
  for (const auto& [name, entry] : entries_) names.insert(name);
  for (const auto& [name, bytes] : quota_bytes_) names.insert(name);
  return names;
}

std::optional<int64_t> Keyring::UnconfirmedPeriod(const Digest& name, Instant time) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? std::nullopt : PeriodOf(entry->second, time);
}

uint64_t Keyring::EpochOf(const Digest& name) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = entries_.find(name);
  if (entry == entries_.end()) return 0;
  return entry->second.epoch + PeriodOf(entry->second, now_()).value_or(0);
}

std::string Keyring::RecordOf(const Digest& name) {
  const std::scoped_lock lock(mutex_);
  return MakeRecord(name, EntryOf(name).secret);
}

std::shared_ptr<const Owner> Keyring::Current(const Digest& name) {
  const std::scoped_lock lock(mutex_);
  return EntryOf(name).owner;
}

std::pair<std::shared_ptr<const Owner>, TenantSecret> Keyring::CurrentWithSecret(
    const Digest& name) {
  const std::scoped_lock lock(mutex_);
  const Entry& entry = EntryOf(name);
  return {entry.owner, entry.secret};
}

bool Keyring::Knows(const Digest& name) const {
  const std::scoped_lock lock(mutex_);
  return entries_.contains(name);
}

std::shared_ptr<const Owner> Keyring::Replace(const Digest& name) {
  const std::scoped_lock lock(mutex_);
  return Erase(name, EntryOf(name).secret.generation);
}

void Keyring::set_erasing_all(bool on) {
  const std::scoped_lock lock(mutex_);
  erasing_all_ = on;
}

bool Keyring::Learn(const Digest& name, std::string_view record) {
  const std::optional<TenantSecret> stored = Open(name, record);
  if (stored) Merge(name, stored, Reach::kLocal);
  return stored.has_value();
}

Status Keyring::Sync(const Digest& name, std::string record, BlockStore& store, Reach reach,
                     Deadline deadline, const std::function<void(const OwnerTag&)>& on_garbage) {
  // Compare and swap, since another server may replace the record between our read and our write.
  for (int attempt = 0; attempt < kSwapAttempts; ++attempt) {
    if (attempt > 0) {
      Result<std::string> changed = store.GetSecret(name, deadline);
      if (!changed) return Fail(changed.error());
      record = std::move(*changed);
    }
    const std::optional<TenantSecret> stored = Open(name, record);
    const TenantSecret winner = Merge(name, stored, reach);
    if (stored == winner) return {};
    if (stored && stored->value != winner.value) on_garbage(Owner::TagOf(stored->value));

    const Result<bool> swapped = store.SwapSecret(name, record, MakeRecord(name, winner), deadline);
    if (!swapped) return Fail(swapped.error());
    if (!*swapped) continue;
    // The store now holds the winner, so an erasure of ours is shared.
    Merge(name, winner, reach);
    return {};
  }
  return Fail(ErrorCode::kUnavailable, "a tenant's secret keeps changing");
}

TenantSecret Keyring::Merge(const Digest& name, const std::optional<TenantSecret>& stored,
                            Reach reach) {
  const std::scoped_lock lock(mutex_);
  const bool shared = reach == Reach::kShared;
  // During an erasure of all, a tenant that is new here gets a new secret, and not the stored one.
  if (stored && !entries_.contains(name) && !erasing_all_) Install(name, *stored);
  Entry& entry = EntryOf(name);
  if (stored && stored->generation >= entry.secret.generation) {
    if (stored->value == entry.secret.value) {
      entry.secret = *stored;
      if (shared) entry.erasure_unshared = false;
    } else if (shared && entry.erasure_unshared) {
      // Two erasures crossed, and clocks cannot be trusted to say which was the later: honour both.
      on_retire_(Erase(name, stored->generation));
      // A shared store also wins a tie, so that servers which began together come to agree.
    } else if (shared || stored->generation > entry.secret.generation) {
      on_retire_(Install(name, *stored));
    }
  }
  if (shared) entry.leased_at = now_();
  return entry.secret;
}

// Returns the owner that this retires. The secret may be of any age, so it has no lease yet.
std::shared_ptr<Owner> Keyring::Install(const Digest& name, const TenantSecret& secret) {
  const CacheOwner cache_owner{next_owner_id_++, QuotaLocked(name)};
  Entry& entry = entries_[name];
  if (entry.owner) {
    entry.owner->Retire();
    ++entry.epoch;
  }
  entry.secret = secret;
  entry.leased_at = now_() - kSecretLease;
  return std::exchange(entry.owner, std::make_shared<Owner>(name, secret.value, cache_owner));
}

std::shared_ptr<Owner> Keyring::Erase(const Digest& name, int64_t past_generation) {
  // The time orders erasures by servers that have not heard of each other's.
  std::shared_ptr<Owner> retired =
      Install(name, {std::max(past_generation + 1, UnixMilliseconds()), RandomSecret()});
  Entry& entry = entries_.at(name);
  entry.erasure_unshared = true;
  entry.leased_at = now_();
  return retired;
}

// A secret that is made here starts with a lease, since nothing under it is any older.
Keyring::Entry& Keyring::EntryOf(const Digest& name) {
  if (!entries_.contains(name)) {
    Install(name, {-UnixMilliseconds(), RandomSecret()});
    entries_.at(name).leased_at = now_();
    if (erasing_all_) Erase(name, 0);
  }
  return entries_.at(name);
}

// A period is named by the time at which it starts.
std::optional<int64_t> Keyring::PeriodOf(const Entry& entry, Instant time) const {
  const int64_t leases = (time - entry.leased_at) / kSecretLease;
  if (reach_ == Reach::kLocal || leases < 1) return std::nullopt;
  return (entry.leased_at + leases * kSecretLease).time_since_epoch().count();
}

}  // namespace kvkeep
