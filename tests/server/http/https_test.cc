// What of HTTPS needs short limits, or exact bytes. The rest is in tests/e2e/test_tls.py.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <openssl/ec.h>
#include <openssl/pem.h>

#include <chrono>
#include <memory>
#include <string>
#include <thread>

#include "lib/tls/tls_session.h"
#include "server/http/http_server.h"
#include "server/http/raw_client.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

// With its key, for the name "server".
void WriteSelfSigned(const std::string& path) {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const std::unique_ptr<X509, decltype(&X509_free)> owned(X509_new(), X509_free);
  X509* certificate = owned.get();
  X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>("server"), -1, -1, 0);
  X509_set_issuer_name(certificate, X509_get_subject_name(certificate));
  X509_gmtime_adj(X509_getm_notBefore(certificate), -3600);
  X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
  X509_set_pubkey(certificate, key.get());
  X509_sign(certificate, key.get(), EVP_sha256());
  const std::unique_ptr<BIO, decltype(&BIO_free)> file(BIO_new_file(path.c_str(), "w"), BIO_free);
  PEM_write_bio_X509(file.get(), certificate);
  PEM_write_bio_PrivateKey(file.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
}

class HttpsTest : public testing::Test {
 protected:
  void Start(const HttpLimits& limits) {
    const std::string pem = folder.path() / "own.pem";
    WriteSelfSigned(pem);
    trust = TlsContext::Load(TlsContext::Role::kClient, {.ca = pem}).value();
    server = HttpServer::Bind("127.0.0.1", 0, limits).value();
    server->set_tls(TlsContext::Load(TlsContext::Role::kServer, {.certificate = pem}).value());
    const auto stream = [](const HttpRequest& request, const Responder& responder) {
      responder.BeginEvents();
      responder.Relay("part");
      responder.EndRelay(/*is_whole=*/request.query == "whole");
    };
    server->Serve({.routes = {{"GET", "/", Route::Thread::kIo, stream}}});
    io_thread = std::jthread([this] { server->Run(); });
  }

  void TearDown() override { server->Abort(); }

  // Returns what the server sends after the handshake until it closes. Ours go a byte at a time.
  std::string Ask(TlsSession& session, std::string_view request) {
    RawClient client(server->port());
    std::string plain;
    std::string wire;
    std::string received;
    do {
      EXPECT_TRUE(session.Receive(received, plain, wire));
      if (session.is_established()) {
        EXPECT_TRUE(session.Send(std::exchange(request, {}), wire));
      }
      for (const char& byte : wire) client.Send({&byte, 1});
      wire.clear();
      received = client.ReadSome();
    } while (!received.empty());
    return plain;
  }

  TempDir folder;
  std::shared_ptr<TlsContext> trust;
  std::unique_ptr<HttpServer> server;
  std::jthread io_thread;
};

constexpr std::string_view kPartOfAHello = "\x16\x03\x01";

TEST_F(HttpsTest, AHandshakeThatStallsIsTimedOut) {
  Start({.idle_timeout = std::chrono::hours(1), .request_timeout = std::chrono::milliseconds(20)});
  EXPECT_EQ(RawClient(server->port()).Send(kPartOfAHello).Read(), "");
}

TEST_F(HttpsTest, HandshakesThatStallMakeWayForANewcomer) {
  Start({.max_connections = 1, .max_keyless_connections = 1});
  RawClient stalled(server->port());
  stalled.Send(kPartOfAHello);
  TlsSession session(*trust, {"server"});
  EXPECT_THAT(Ask(session, "GET /?whole HTTP/1.0\r\n\r\n"), testing::EndsWith("part"));
  EXPECT_EQ(stalled.Read(), "");
}

TEST_F(HttpsTest, OnlyAWholeStreamEndsWithCloseNotify) {
  Start({});
  for (const std::string query : {"whole", "broken"}) {
    TlsSession session(*trust, {"server"});
    EXPECT_THAT(Ask(session, "GET /?" + query + " HTTP/1.1\r\nConnection: close\r\n\r\n"),
                testing::HasSubstr("part"));
    EXPECT_EQ(session.has_peer_finished(), query == "whole");
  }
}

}  // namespace
}  // namespace kvkeep
