#include "server/http/origin_policy.h"

#include <gmock/gmock.h>

namespace kvkeep {
namespace {

bool Lets(const OriginOptions& options, HttpHeaders headers) {
  return !OriginPolicy::Create(options).value().Refusal({.headers = std::move(headers)});
}

TEST(OriginPolicy, OnLoopbackOnlyItsOwnNamesAreAnswered) {
  for (const char* host : {"localhost", "LocalHost.:80", "127.0.0.1:8000", "127.9.9.9", "[::1]:1",
                           "[::ffff:127.0.0.1]", "0.0.0.0:8000", "box:8000"}) {
    EXPECT_TRUE(Lets({.listen_host = "Box"}, {{"host", host}})) << host;
  }
  for (const char* host :
       {"pages.example", "localhost.pages.example", "127.0.0.1.pages.example:8000", "cafe",
        "localhost:80@pages.example", "[localhost]", "192.0.2.1", "[2001:db8::1]", ":80", "."}) {
    EXPECT_FALSE(Lets({.listen_host = "Box"}, {{"host", host}})) << host;
  }
  EXPECT_FALSE(Lets({}, {{"host", "localhost"}, {"host", "pages.example"}}));
}

TEST(OriginPolicy, BeyondLoopbackAnyAddressIsAnsweredButOnlyListedNames) {
  const OriginOptions options{.allowed_hosts = {"a.example, B.example:80"}, .is_loopback = false};
  for (const char* host : {"192.0.2.1:80", "[2001:db8::1]", "a.example:1", "b.example"}) {
    EXPECT_TRUE(Lets(options, {{"host", host}})) << host;
  }
  for (const char* host : {"sub.a.example", "cafe", "cafe:80"}) {
    EXPECT_FALSE(Lets(options, {{"host", host}})) << host;
  }
  EXPECT_TRUE(Lets({.allowed_hosts = {"*"}}, {{"host", "pages.example"}}));
}

TEST(OriginPolicy, OnlyTheServersOwnPageAndListedOnesMayCall) {
  const OriginOptions options{.allowed_origins = {"HTTPS://App.example:443/", "tauri://localhost"}};
  const auto from = [&](const char* origin) {
    return Lets(options, {{"host", "localhost:8000"}, {"origin", origin}});
  };
  for (const char* origin : {"http://localhost:8000", "https://app.example", "tauri://localhost"}) {
    EXPECT_TRUE(from(origin)) << origin;
  }
  for (const char* origin : {"null", "", "http://localhost:3000", "http://app.example",
                             "https://app.example:8443", "https://app.example.pages.example"}) {
    EXPECT_FALSE(from(origin)) << origin;
  }
}

TEST(OriginPolicy, TakesTheBrowsersWordOnWhoseRequestItIs) {
  EXPECT_TRUE(Lets({}, {{"origin", "https://proxy.example"}, {"sec-fetch-site", "same-origin"}}));
  EXPECT_TRUE(Lets({}, {{"sec-fetch-site", "cross-site"}, {"sec-fetch-mode", "navigate"}}));
  EXPECT_FALSE(Lets({}, {{"sec-fetch-site", "cross-site"}, {"sec-fetch-mode", "no-cors"}}));
}

TEST(OriginPolicy, RefusesEntriesThatCouldNeverMatch) {
  for (const char* origin : {"app.example", "https://app.example/chat", "https://*.example"}) {
    EXPECT_FALSE(OriginPolicy::Create({.allowed_origins = {origin}})) << origin;
  }
  for (const char* host : {"https://llm.example", "*.example"}) {
    EXPECT_FALSE(OriginPolicy::Create({.allowed_hosts = {host}})) << host;
  }
}

}  // namespace
}  // namespace kvkeep
