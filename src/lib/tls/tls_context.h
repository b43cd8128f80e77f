// The certificates of one end of a TLS link, which can be renewed while it is in use. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "kvkeep/result.h"

struct ssl_ctx_st;

namespace kvkeep {

// PEM files, each of which may be left empty.
struct TlsFiles {
  std::string certificate;  // Ours, and then its intermediates.
  std::string key;          // If empty, it is in the certificate's file.
  // Those who may vouch for the peer. Without it a client trusts the system's, and a server asks
  // for no certificate.
  std::string ca;

  bool operator==(const TlsFiles&) const = default;
};

// What the files held at one time, which has been checked. Immutable.
struct TlsCredentials {
  TlsFiles pem;  // The texts, and not the paths.
  std::shared_ptr<ssl_ctx_st> ssl;
};

class TlsContext {
 public:
  enum class Role { kServer, kClient };

  // An error names the file and its fault, and quotes none of it.
  static Result<std::shared_ptr<TlsContext>> Load(Role role, TlsFiles paths);

  // Reads the files again, and returns whether they had changed. A failure changes nothing.
  Result<bool> Reload();

  std::shared_ptr<const TlsCredentials> current() const;
  Role role() const { return role_; }
  const TlsFiles& paths() const { return paths_; }

 private:
  TlsContext(Role role, TlsFiles paths) : role_(role), paths_(std::move(paths)) {}

  const Role role_;
  const TlsFiles paths_;
  mutable std::mutex mutex_;
  std::shared_ptr<const TlsCredentials> current_;
};

// Takes OpenSSL's words for this thread's last failure.
std::string TakeTlsError();

}  // namespace kvkeep
