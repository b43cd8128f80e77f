#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "lib/store/remote/blocks.h"
#include "lib/store/remote/protocol.h"
#include "lib/store/remote/remote_store.h"
#include "lib/store/remote/resolver.h"
#include "lib/store/remote/slot_map.h"
#include "lib/store/remote/url.h"

namespace kvkeep::remote {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(RemoteUrl, IsDescribedWithoutItsPassword) {
  for (const auto& [url, described] : std::vector<std::pair<std::string, std::string>>{
           {"redis://cache", "redis://cache:6379"},
           {" VALKEY://cache:7000/\r\n", "valkey://cache:7000"},
           {"Valkeys://:hunter2@cache/1?ssl_ca_certs=/a/b", "valkeys://cache:6379/1"},
           {"Redis://:hunter2@cache/3", "redis://cache:6379/3"},
           {"redis://al%69ce:hunter2@[::1]:7000/0", "redis://alice@[::1]:7000"},
           {"redis://[fe80::1%25eth0]", "redis://[fe80::1%eth0]:6379"},
           {"redis://a%0Ab:hun@ter/2?#:@cache", "redis://a?b@cache:6379"}}) {
    EXPECT_EQ(DescribeRemoteUrl(url).value_or("refused"), described);
  }
  EXPECT_EQ(ParseUrl("redis://:a%40%2f%25+:@/b@cache")->password, "a@/%+:@/b");
}

TEST(RemoteUrl, ABadOneIsRefusedByCauseAndNeverQuoted) {
  for (const auto& [url, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "must start with"},
           {":hunter2@cache", "must start with"},
           {"hunter2://cache", "must start with"},
           {"REDISS://:hunter2@cache?ssl_ca_certs=/absent%20ca", "cannot read /absent ca"},
           {"rediss://cache?ssl_keyfile=key", "no certificate"},
           {"rediss://cache?ssl_ca_certs=", "path after ssl_ca_certs"},
           {"rediss://cache?ssl_cert_reqs=none", "takes only"},
           {"rediss://:hunter2@cache?ssl_ca_certs=/a@b", "%40"},
           {"redis://cache?ssl_ca_certs=ca", "only with rediss"},
           {"redis://", "host"},
           {"redis://:hunter2@", "host"},
           {"redis://:hunter2@a b", "host"},
           {"redis://hunter2@cache", "colon"},
           {"redis://alice:hunter2", "port from"},
           {"redis://cache:0", "port from"},
           {"redis://cache:65536", "port from"},
           {"redis://:hunter2%4@cache", "percent"},
           {"redis://:hunter2%zz@cache", "percent"},
           {"redis://[::1", "IPv6"},
           {"redis://::1", "IPv6"},
           {"redis://cache/-1", "database"},
           {"redis://cache/hunter2", "database"},
           {"redis://cache?password=hunter2", "query"}}) {
    const std::string error = ErrorOf(OpenRemoteStore({url}));
    EXPECT_THAT(error.substr(0, error.find("; the form")), HasSubstr(cause)) << url;
    EXPECT_THAT(error, Not(HasSubstr("hunter2")));
    EXPECT_EQ(ErrorOf(CheckRemoteUrl(url)), error);
  }
}

std::string Show(const Reply& reply) {
  if (reply.kind == Reply::Kind::kInteger) return std::to_string(reply.integer);
  if (reply.kind == Reply::Kind::kNil) return "nil";
  if (reply.kind != Reply::Kind::kArray)
    return (reply.IsError() ? "!" : "") + std::string(reply.text);
  std::string text = "[";
  for (const Reply& element : reply.elements) text += Show(element) + ",";
  return text + "]";
}

constexpr std::string_view kReplies =
    "+OK\r\n:-7\r\n$-1\r\n$4\r\na\r\nb\r\n-ERR x\r\n*3\r\n*2\r\n:1\r\n$1\r\nk\r\n*0\r\n+z\r\n";

TEST(ReplyParser, GivesTheSameRepliesHoweverTheBytesAreCut) {
  for (size_t piece = 1; piece <= kReplies.size(); ++piece) {
    ReplyParser parser;
    std::vector<std::string> shown;
    for (size_t at = 0; at < kReplies.size(); at += piece) {
      ASSERT_TRUE(parser.Feed(kReplies.substr(at, piece),
                              [&](const Reply& reply) { shown.push_back(Show(reply)); }));
    }
    EXPECT_THAT(shown, ElementsAre("OK", "-7", "nil", "a\r\nb", "!ERR x", "[[1,k,],[],z,]"));
    EXPECT_TRUE(parser.between_replies());
  }
}

// To claim more than is sure to come would leave a connection waiting for ever.
TEST(ReplyParser, AwaitsOnlyTheRestOfAStringWhoseSizeItKnows) {
  ReplyParser parser;
  std::string awaited;
  for (const char& byte : std::string_view(":12\r\n*2\r\n$4\r\n99\r\n\r\n+77\r\n")) {
    EXPECT_TRUE(parser.Feed({&byte, 1}, [](const Reply&) {}));
    awaited += std::to_string(parser.awaited_bytes());
  }
  EXPECT_EQ(awaited, "000000000000654321000000");
}

TEST(ReplyParser, SurvivesDamagedReplies) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  constexpr std::string_view kAlphabet = "+-:$*%~>|#,_(=!0129\r\n";
  int num_refused = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string bytes(kReplies);
    for (int i = 0; i < 2; ++i)
      bytes[random() % bytes.size()] = kAlphabet[random() % kAlphabet.size()];
    SlotMap slots({"seed"});
    num_refused += !ReplyParser().Feed(bytes, [&](const Reply& reply) { slots.Learn(reply, {}); });
    EXPECT_EQ(slots.NodeOf("key").host, "seed");
  }
  EXPECT_GT(num_refused, 0);
}

TEST(Redirect, NamesANodeByAddressOrMeansTheSendersHost) {
  const auto parse = [](std::string_view text) {
    const auto redirect = ParseRedirect({.kind = Reply::Kind::kError, .text = text}, {"sender"});
    return redirect ? Describe(redirect->node) : "none";
  };
  EXPECT_EQ(parse("MOVED 1 ::1:7000"), "[::1]:7000");
  EXPECT_EQ(parse("ASK 16383 :7001"), "sender:7001");
  for (const auto* bad :
       {"MOVED ", "MOVED 1", "MOVED 16384 a:1", "ASK 1 a", "ASK 1 ?:1", "ASK a:1"}) {
    EXPECT_EQ(parse(bad), "none") << bad;
  }
}

TEST(Resolver, ASlowLookupBlocksNobodyAndServesLaterCalls) {
  std::promise<void> release;
  const auto count = std::make_shared<std::atomic<int>>(0);
  Resolver resolver([count, released = release.get_future().share()](const Endpoint&) {
    released.wait();
    ++*count;
    return std::vector<Address>(1);
  });
  EXPECT_FALSE(IsReady(resolver.Resolve({"slow"})));
  const Resolver::Lookup second = resolver.Resolve({"slow"});
  release.set_value();
  EXPECT_EQ(second.get().addresses->size(), 1);
  EXPECT_EQ(*count, 1);
}

}  // namespace
}  // namespace kvkeep::remote
