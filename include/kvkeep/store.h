// Opaque values under keys, by owner, in the same tiers as an engine's blocks: RAM, disk and
// Valkey. They are in this process, or in the `kvkeep store` at `tiers.store_socket`.
//
// It is a cache. Any value may be gone, and equal keys must mean values that can stand for each
// other, since a key that is present is not written again. A value that is read is one that was
// written, whole. A store that is absent, stalled or full, and a damaged value, are counted misses
// and never errors. Thread-safe.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/tiers.h"

namespace kvkeep {

inline constexpr size_t kMaxStoreValueBytes = size_t{128} << 20;
inline constexpr size_t kMaxStoreKeyBytes = 1024;
inline constexpr size_t kMaxStoreBatchKeys = size_t{1} << 20;

struct StoreOptions {
  // With `store_socket`, the tiers and their limits are the daemon's: set only `timeout` besides.
  TierOptions tiers;
  std::chrono::milliseconds cache_ttl{0};            // From a value's write. 0 is no limit.
  std::map<std::string, int64_t> cache_quota_bytes;  // By owner. It holds in each tier.
  std::function<void(std::string_view)> on_notice;   // For the operator. Called from any thread.
};

// Whose values a call is about. Values are shared only where both owner and name space are equal.
struct StoreScope {
  std::string owner = "default";  // A tenant: the unit of quotas and erasure.
  // Must cover all that the values depend on and the keys do not, such as weights and layout.
  std::string name_space;
  // From IssueToken. It takes the place of `owner`. With one that is forged, or is from before its
  // owner's last erasure, every key is refused.
  std::optional<std::string> token;
};

// Lets one process name an owner to another, through hands that may not choose one.
struct OwnerToken {
  std::string text;   // Hexadecimal. It does not reveal the owner's name.
  int64_t epoch = 0;  // 0 until the owner's first erasure, and higher after each.
};

// What became of one key.
enum class StoreOutcome : uint8_t {
  kOk,           // It is present, was read, or was taken for writing.
  kAbsent,       // Never written, or evicted, expired or erased.
  kDamaged,      // It failed verification, and was dropped.
  kWrongSize,    // The value is whole, but not of the buffer's size.
  kUnavailable,  // The store is absent, stalled or too busy.
  kRefused,      // For its token, its owner's quota, or a size that no tier takes.
  kCancelled,
};
inline constexpr size_t kStoreOutcomes = 7;

// "ok", "absent", "damaged", "wrong_size", "unavailable", "refused" or "cancelled".
std::string_view StoreOutcomeName(StoreOutcome outcome);

// A call under way. It may outlive its store. Destroying it cancels it.
class [[nodiscard]] StoreOperation {
 public:
  struct State;

  explicit StoreOperation(std::shared_ptr<State> state);
  StoreOperation(StoreOperation&&) noexcept = default;
  StoreOperation& operator=(StoreOperation&& other) noexcept;
  ~StoreOperation();

  // Once this is true, the buffers are the caller's again. It becomes so within seconds even if
  // the store hangs.
  bool done() const;
  bool WaitFor(std::chrono::milliseconds time) const;  // Returns done().

  // One outcome for each key, which lasts as long as this does. A buffer whose read is not kOk
  // holds nothing of use.
  std::span<const StoreOutcome> Wait() const;

  // Makes it done. It waits for no I/O: only for values that are being copied at this moment.
  void Cancel();

  double seconds() const;  // From the call until it was done, or until now.

 private:
  std::shared_ptr<State> state_;
};

struct StoreStats {
  using Counts = std::array<int64_t, kStoreOutcomes>;  // Keys, indexed by StoreOutcome.

  // This Store's own calls, since it was opened.
  Counts lookups{};
  Counts reads{};
  Counts writes{};
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
};

class Store {
 public:
  // A daemon that is absent is no error: it is used from whenever it appears.
  static Result<std::unique_ptr<Store>> Open(const StoreOptions& options);

  // Cancels operations under way. Tiers in this process then write out what they have taken.
  virtual ~Store() = default;

  // These four return at once, and fail only for a bad argument. Give a prompt's keys in order:
  // the first is kept longest. Each buffer is of its value's size, from 1 byte up, and must last
  // and be left alone until the operation is done.

  // Eviction takes a look-up for a request's arrival, so make one for each, of its whole prompt.
  virtual Result<StoreOperation> LookUp(const StoreScope& scope, std::vector<std::string> keys) = 0;
  virtual Result<StoreOperation> Read(const StoreScope& scope, std::vector<std::string> keys,
                                      std::vector<std::span<std::byte>> buffers) = 0;
  virtual Result<StoreOperation> Write(const StoreScope& scope, std::vector<std::string> keys,
                                       std::vector<std::span<const std::byte>> values) = 0;
  // Says that a request is done with these keys, as a read or a write does, and that each follows
  // the one before. It is no new request. kOk means only that the store has heard.
  virtual Result<StoreOperation> Renew(const StoreScope& scope, std::vector<std::string> keys) = 0;

  virtual StoreStats stats() const = 0;  // It never waits.

  // The rest wait, and fail if the store cannot be reached.

  // Until the writes that were begun before it are in every tier that will have them, durably.
  virtual Status Flush() = 0;

  // Deletes all the owner's values, in every name space, and ends its tokens.
  virtual Result<ErasureReport> Erase(const std::string& owner) = 0;

  // Writes under the token keep the owner within `quota_bytes` too, unless that is 0. It is good
  // for any Store on these tiers, also after a restart.
  virtual Result<OwnerToken> IssueToken(const std::string& owner, int64_t quota_bytes) = 0;

  virtual Result<std::vector<TierStats>> GetTierStats() = 0;
};

}  // namespace kvkeep
