// Keeps a few small records by name, durably: each tenant's sealed secret. Records are never
// evicted and never expire. Thread-safe.
#pragma once

#include <chrono>
#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/digest.h"

namespace kvkeep {

using Deadline = std::chrono::steady_clock::time_point;

inline constexpr size_t kMaxSecretRecordBytes = 128;

class SecretStore {
 public:
  virtual ~SecretStore() = default;

  // Empty where there is no record.
  virtual Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                                      Deadline deadline) = 0;

  Result<std::string> GetSecret(const Digest& name, Deadline deadline) {
    return GetSecrets({&name, 1}, deadline).map([](const auto& records) {
      return records.front();
    });
  }

  // Every record, if the store can list them without I/O, and otherwise none.
  virtual std::map<Digest, std::string> SecretsInMemory() const = 0;

  // Every record, or nothing if that takes a further call. Each call carries on from the last, and
  // they come from one thread.
  virtual Result<std::optional<std::map<Digest, std::string>>> ListSecrets(Deadline /*deadline*/) {
    return SecretsInMemory();
  }

  // Atomically stores `desired` if the record is now `expected` (empty for none), and returns
  // whether it did. The old record is overwritten, not merely superseded.
  virtual Result<bool> SwapSecret(const Digest& name, std::string_view expected,
                                  std::string_view desired, Deadline deadline) = 0;
};

}  // namespace kvkeep
