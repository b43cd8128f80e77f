#include "lib/tls/tls_context.h"

#include <fmt/format.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "lib/base/check.h"
#include "lib/base/files.h"
#include "lib/base/strings.h"

namespace kvkeep {
namespace {

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

constexpr size_t kMaxPemBytes = 4 << 20;
constexpr std::array kSystemCaFiles = {"/etc/ssl/certs/ca-certificates.crt",
                                       "/etc/pki/tls/certs/ca-bundle.crt",
                                       "/etc/ssl/ca-bundle.pem"};

tl::unexpected<Error> BadFile(const std::string& path, std::string_view fault) {
  ERR_clear_error();
  return Fail(ErrorCode::kInvalidArgument, fmt::format("{} {}", path, fault));
}

Result<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  std::error_code ignored;  // Reading reports it.
  if (std::filesystem::is_other(path, ignored)) {
    return BadFile(path, "is not a regular file, so it could not be read again when it is renewed");
  }
  return ReadSmallFile(path, kMaxPemBytes).map([](std::string text) {
    // Files that were joined have one each, and OpenSSL would pass over the block behind it.
    std::erase_if(text, [](char byte) { return kByteOrderMark.find(byte) != std::string::npos; });
    return text;
  });
}

std::unique_ptr<BIO, decltype(&BIO_free)> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Or OpenSSL would wait for one on the terminal.
int RefusePassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* was_asked) {
  if (was_asked != nullptr) *static_cast<bool*>(was_asked) = true;
  return -1;
}

Result<std::vector<Certificate>> ParseCertificates(const std::string& path,
                                                   const std::string& pem) {
  const auto reader = ReaderOf(pem);
  std::vector<Certificate> all;
  while (X509* next = PEM_read_bio_X509_AUX(reader.get(), nullptr, RefusePassphrase, nullptr)) {
    all.emplace_back(next, X509_free);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return BadFile(path, "has a damaged certificate: " + TakeTlsError());
  }
  if (all.empty()) return BadFile(path, "has no certificate in PEM form (BEGIN CERTIFICATE)");
  ERR_clear_error();
  return all;
}

Status UseChain(SSL_CTX* ssl, const std::string& path, const std::string& pem) {
  const auto chain = ParseCertificates(path, pem);
  if (!chain) return Fail(chain.error());
  if (X509_cmp_current_time(X509_get0_notAfter(chain->front().get())) < 0) {
    return BadFile(path, "has a certificate that has expired");
  }
  bool usable = SSL_CTX_use_certificate(ssl, chain->front().get()) == 1;
  for (size_t i = 1; usable && i < chain->size(); ++i) {
    usable = SSL_CTX_add1_chain_cert(ssl, (*chain)[i].get()) == 1;
  }
  return usable ? Status() : BadFile(path, "has an unusable certificate: " + TakeTlsError());
}

Status UseKey(SSL_CTX* ssl, const TlsFiles& paths, const TlsFiles& pem) {
  const std::string& path = paths.key.empty() ? paths.certificate : paths.key;
  const auto reader = ReaderOf(paths.key.empty() ? pem.certificate : pem.key);
  bool encrypted = false;
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(reader.get(), nullptr, RefusePassphrase, &encrypted), EVP_PKEY_free);
  if (!key) {
    return BadFile(path, encrypted ? "has an encrypted key; `openssl pkey` writes a plain one"
                                   : "has no private key in PEM form (BEGIN PRIVATE KEY)");
  }
  if (X509_check_private_key(SSL_CTX_get0_certificate(ssl), key.get()) != 1 ||
      SSL_CTX_use_PrivateKey(ssl, key.get()) != 1) {
    return BadFile(path,
                   "has a key that is not that of the first certificate in " + paths.certificate);
  }
  return {};
}

Status Trust(SSL_CTX* ssl, TlsContext::Role role, const std::string& path, const std::string& pem) {
  return ParseCertificates(path, pem).map([&](const std::vector<Certificate>& authorities) {
    for (const Certificate& each : authorities) {
      X509_STORE_add_cert(SSL_CTX_get_cert_store(ssl), each.get());
      // So that a client with several certificates knows which to show.
      if (role == TlsContext::Role::kServer) SSL_CTX_add_client_CA(ssl, each.get());
    }
  });
}

// OpenSSL's own default is a folder of the machine that built it, so that comes last.
Status TrustSystem(SSL_CTX* ssl) {
  if (const char* named = std::getenv("SSL_CERT_FILE"); named != nullptr && *named != '\0') {
    return ReadPem(named).and_then(
        [&](const std::string& pem) { return Trust(ssl, TlsContext::Role::kClient, named, pem); });
  }
  for (const char* path : kSystemCaFiles) {
    if (SSL_CTX_load_verify_locations(ssl, path, nullptr) == 1) return {};
  }
  SSL_CTX_set_default_verify_paths(ssl);
  return {};
}

Result<std::shared_ptr<SSL_CTX>> MakeSsl(TlsContext::Role role, const TlsFiles& paths,
                                         const TlsFiles& pem) {
  ERR_clear_error();
  std::shared_ptr<SSL_CTX> owner(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* ssl = owner.get();
  if (ssl == nullptr) return Fail(ErrorCode::kInternal, "cannot set up TLS: " + TakeTlsError());
  SSL_CTX_set_min_proto_version(ssl, TLS1_2_VERSION);
  SSL_CTX_set_cipher_list(ssl, "ECDHE+AESGCM+AES128:ECDHE+AESGCM:ECDHE+CHACHA20");  // TLS 1.2.
  // A resumed session would outlast its certificate, and its peer would not be checked.
  SSL_CTX_set_options(ssl, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_num_tickets(ssl, 0);
  SSL_CTX_set_session_cache_mode(ssl, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(ssl, SSL_MODE_NO_AUTO_CHAIN);
  // An intermediate that is trusted needs no root beside it.
  X509_STORE_set_flags(SSL_CTX_get_cert_store(ssl), X509_V_FLAG_PARTIAL_CHAIN);

  const bool is_client = role == TlsContext::Role::kClient;
  if (is_client) {
    // Blocks go by in bulk, and this cipher is the quickest where the CPU has AES.
    SSL_CTX_set_ciphersuites(
        ssl, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256");
  } else {
    SSL_CTX_set_mode(ssl, SSL_MODE_RELEASE_BUFFERS);  // Most connections are idle.
  }
  if (is_client || !paths.ca.empty()) SSL_CTX_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
  Status status;
  if (!paths.certificate.empty()) {
    status = UseChain(ssl, paths.certificate, pem.certificate).and_then([&] {
      return UseKey(ssl, paths, pem);
    });
  }
  if (status && !paths.ca.empty()) status = Trust(ssl, role, paths.ca, pem.ca);
  if (status && paths.ca.empty() && is_client) status = TrustSystem(ssl);
  ERR_clear_error();
  return status.map([&] { return std::move(owner); });
}

}  // namespace

Result<std::shared_ptr<TlsContext>> TlsContext::Load(Role role, TlsFiles paths) {
  // Threads that have used it may still be ending as the process does.
  KVKEEP_CHECK(OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1);
  if (paths.certificate.empty() && !paths.key.empty()) {
    return BadFile(paths.key, "is given as a key, but no certificate is given with it");
  }
  for (std::string* path : {&paths.certificate, &paths.key, &paths.ca}) {
    std::error_code ignored;  // The working folder may change before they are read again.
    if (!path->empty()) *path = std::filesystem::absolute(*path, ignored);
  }
  std::shared_ptr<TlsContext> context(new TlsContext(role, std::move(paths)));
  return context->Reload().map([&](bool) { return context; });
}

Result<bool> TlsContext::Reload() {
  TlsFiles pem;
  for (const auto file : {&TlsFiles::certificate, &TlsFiles::key, &TlsFiles::ca}) {
    Result<std::string> text = ReadPem(paths_.*file);
    if (!text) return Fail(text.error());
    pem.*file = std::move(*text);
  }
  if (const auto old = current(); old && old->pem == pem) return false;
  return MakeSsl(role_, paths_, pem).map([&](std::shared_ptr<SSL_CTX> ssl) {
    const std::scoped_lock lock(mutex_);
    current_ = std::make_shared<TlsCredentials>(TlsCredentials{std::move(pem), std::move(ssl)});
    return true;
  });
}

std::shared_ptr<const TlsCredentials> TlsContext::current() const {
  const std::scoped_lock lock(mutex_);
  return current_;
}

std::string TakeTlsError() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "an unknown fault";
}

}  // namespace kvkeep
