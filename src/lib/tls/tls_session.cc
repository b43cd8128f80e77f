#include "lib/tls/tls_session.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/check.h"
#include "lib/base/loopback.h"

namespace kvkeep {
namespace {

// As a certificate has it: with no zone of an IPv6 address, and no final dot.
std::string CertifiedForm(const std::string& host) {
  std::string name = host.substr(0, host.find('%'));
  if (name.ends_with('.')) name.pop_back();
  return name;
}

bool IsCertifiedFor(X509* certificate, const std::string& host) {
  const std::string name = CertifiedForm(host);
  if (ParseIpAddress(name)) return X509_check_ip_asc(certificate, name.c_str(), 0) == 1;
  // To OpenSSL a leading dot would stand for every name below it.
  return !name.starts_with('.') &&
         X509_check_host(certificate, name.data(), name.size(),
                         X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS, nullptr) == 1;
}

}  // namespace

// A BIO that reads and writes the caller's buffers in place.
class TlsSession::Transport {
 public:
  static BIO* For(TlsSession& session) {
    static BIO_METHOD* const method = [] {
      BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "kvkeep");
      BIO_meth_set_read_ex(made, Read);
      BIO_meth_set_write_ex(made, Write);
      BIO_meth_set_ctrl(made, [](BIO*, int command, long, void*) -> long {
        return command == BIO_CTRL_FLUSH ? 1 : 0;
      });
      return made;
    }();
    BIO* bio = BIO_new(method);
    KVKEEP_CHECK(bio != nullptr);
    BIO_set_data(bio, &session);
    BIO_set_init(bio, 1);
    return bio;
  }

 private:
  static int Read(BIO* bio, char* bytes, size_t most, size_t* size) {
    std::string_view& received = static_cast<TlsSession*>(BIO_get_data(bio))->received_;
    *size = received.copy(bytes, most);
    received.remove_prefix(*size);
    BIO_clear_retry_flags(bio);
    if (*size == 0) BIO_set_retry_read(bio);
    return *size > 0 ? 1 : 0;
  }

  static int Write(BIO* bio, const char* bytes, size_t size, size_t* written) {
    static_cast<TlsSession*>(BIO_get_data(bio))->wire_->append(bytes, size);
    *written = size;
    return 1;
  }
};

TlsSession::TlsSession(const TlsContext& context, std::vector<std::string> hosts)
    : context_(context),
      hosts_(std::move(hosts)),
      verified_by_(context.current()),
      ssl_(SSL_new(verified_by_->ssl.get())) {
  KVKEEP_CHECK(ssl_ != nullptr);
  BIO* transport = Transport::For(*this);
  SSL_set_bio(ssl_, transport, transport);
  if (context.role() == TlsContext::Role::kServer) {
    SSL_set_accept_state(ssl_);
    return;
  }
  SSL_set_connect_state(ssl_);
  const std::string name = CertifiedForm(hosts_.at(0));
  if (!ParseIpAddress(name)) SSL_set_tlsext_host_name(ssl_, name.c_str());
}

TlsSession::~TlsSession() { SSL_free(ssl_); }

Status TlsSession::Receive(std::string_view received, std::string& plain, std::string& wire) {
  const auto append = [&](std::string_view record) {
    plain += record;
    return Status();
  };
  return Receive(received, append, wire);
}

Status TlsSession::Receive(std::string_view received, const Sink& sink, std::string& wire) {
  ERR_clear_error();
  received_ = received;
  wire_ = &wire;
  Status status = established_ ? Status() : Handshake();
  if (status && established_) status = Decrypt(sink);
  received_ = {};
  return status;
}

Status TlsSession::Handshake() {
  if (const int result = SSL_do_handshake(ssl_); result != 1) {
    return SSL_get_error(ssl_, result) == SSL_ERROR_WANT_READ ? Status() : Failure();
  }
  X509* peer = SSL_get0_peer_certificate(ssl_);
  const auto is_certified = [&](const std::string& host) { return IsCertifiedFor(peer, host); };
  if (!hosts_.empty() && (peer == nullptr || std::ranges::none_of(hosts_, is_certified))) {
    return Fail(ErrorCode::kUnavailable, fmt::format("TLS failed: its certificate is not for {}",
                                                     fmt::join(hosts_, " or ")));
  }
  established_ = true;
  return {};
}

Status TlsSession::Decrypt(const Sink& sink) {
  static_assert(kMaxRecordBytes >= SSL3_RT_MAX_PACKET_SIZE);
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> record;
  size_t size = 0;
  while (SSL_read_ex(ssl_, record.data(), record.size(), &size) == 1) {
    if (Status taken = sink({record.data(), size}); !taken) return taken;
  }
  const int error = SSL_get_error(ssl_, 0);
  peer_finished_ = error == SSL_ERROR_ZERO_RETURN;
  return peer_finished_ || error == SSL_ERROR_WANT_READ ? Status() : Failure();
}

Status TlsSession::Send(std::string_view plain, std::string& wire) {
  if (plain.empty()) return {};
  wire_ = &wire;
  size_t size = 0;
  return SSL_write_ex(ssl_, plain.data(), plain.size(), &size) == 1 ? Status() : Failure();
}

void TlsSession::Finish(std::string& wire) {
  wire_ = &wire;
  if ((SSL_get_shutdown(ssl_) & SSL_SENT_SHUTDOWN) == 0) SSL_shutdown(ssl_);
  ERR_clear_error();
}

bool TlsSession::IsClientTrusted() {
  X509* peer = SSL_get0_peer_certificate(ssl_);
  if (peer == nullptr || X509_cmp_current_time(X509_get0_notAfter(peer)) < 0) return false;
  std::shared_ptr<const TlsCredentials> current = context_.current();
  if (current == verified_by_) return true;
  const std::unique_ptr<X509_STORE_CTX, decltype(&X509_STORE_CTX_free)> check(X509_STORE_CTX_new(),
                                                                              X509_STORE_CTX_free);
  const bool trusted = check &&
                       X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(current->ssl.get()),
                                           peer, SSL_get_peer_cert_chain(ssl_)) == 1 &&
                       X509_STORE_CTX_set_default(check.get(), "ssl_client") == 1 &&
                       X509_verify_cert(check.get()) == 1;
  ERR_clear_error();
  if (trusted) verified_by_ = std::move(current);
  return trusted;
}

Status TlsSession::Failure() const {
  std::string cause = TakeTlsError();
  if (const long verdict = SSL_get_verify_result(ssl_); verdict != X509_V_OK) {
    cause =
        fmt::format("its certificate is not trusted: {}", X509_verify_cert_error_string(verdict));
  }
  return Fail(ErrorCode::kUnavailable, "TLS failed: " + cause);
}

}  // namespace kvkeep
