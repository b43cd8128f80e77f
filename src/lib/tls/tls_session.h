// One TLS connection as bytes, with no I/O: its user moves them to and from the socket. Use it from
// one thread at a time. A failure is final, but may leave an alert in `wire` that is worth sending.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/tls/tls_context.h"

struct ssl_st;

namespace kvkeep {

// Whether a client that has sent these first bytes means to speak TLS.
inline bool BeginsTlsHandshake(std::string_view bytes) { return bytes.starts_with('\x16'); }

class TlsSession {
 public:
  // The most that a session holds of what it has received: a record that is not yet whole.
  static constexpr size_t kMaxRecordBytes = 18 << 10;

  // Takes one record's bytes, which last only for the call. It must not use the session.
  using Sink = std::function<Status(std::string_view)>;

  // A client takes a certificate for any of `hosts`, which are names or addresses, and asks for the
  // first. It begins with a Receive of nothing. `context` must outlive the session.
  explicit TlsSession(const TlsContext& context, std::vector<std::string> hosts = {});
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Takes all of `received`. Appends what it decrypts to `plain`, and what must be sent to `wire`.
  // Before is_established() this may take milliseconds.
  Status Receive(std::string_view received, std::string& plain, std::string& wire);
  // The same with one copy fewer. It stops at the sink's first failure, and returns that.
  Status Receive(std::string_view received, const Sink& sink, std::string& wire);

  // These are for an established session.
  Status Send(std::string_view plain, std::string& wire);
  void Finish(std::string& wire);  // Tells the peer that nothing has been cut off.

  bool is_established() const { return established_; }
  bool has_peer_finished() const { return peer_finished_; }

  // For a server: whether the client showed a certificate that the context's present CAs vouch for.
  bool IsClientTrusted();

 private:
  class Transport;

  Status Handshake();
  Status Decrypt(const Sink& sink);
  Status Failure() const;

  const TlsContext& context_;
  const std::vector<std::string> hosts_;
  std::shared_ptr<const TlsCredentials> verified_by_;
  ssl_st* const ssl_;
  // The arguments of the call in progress, where OpenSSL's callbacks find them.
  std::string_view received_;
  std::string* wire_ = nullptr;
  bool established_ = false;
  bool peer_finished_ = false;
};

}  // namespace kvkeep
