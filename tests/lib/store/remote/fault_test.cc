#include <fcntl.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <string>
#include <thread>
#include <vector>

#include "lib/store/remote/blocks.h"
#include "lib/store/remote/connection.h"
#include "lib/store/remote/mock_server.h"
#include "lib/store/remote/valkey_server.h"

namespace kvkeep::remote {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using Clock = std::chrono::steady_clock;

// Every fault here would hold a call for far longer than this.
constexpr auto kSlack = 10s;

Deadline Soon() { return Clock::now() + 50ms; }

void ExpectEveryCallToFailInTime(BlockStore& store, const Blocks& blocks) {
  const Clock::time_point start = Clock::now();
  EXPECT_FALSE(blocks.CountIn(store, Soon()));
  EXPECT_FALSE(blocks.ReadFrom(store, Soon()));
  EXPECT_FALSE(blocks.WriteTo(store, Soon()));
  EXPECT_FALSE(store.Remove({}, Soon()));
  EXPECT_FALSE(store.EraseOwners({{9}}, Soon()));
  EXPECT_FALSE(store.GetSecret({}, Soon()));
  EXPECT_FALSE(store.SwapSecret({}, "", "x", Soon()));
  EXPECT_FALSE(store.OtherNumericsIds(Soon()));
  EXPECT_LT(Clock::now() - start, kSlack);
}

// A real server with three blocks, behind a proxy.
class ProxyFaultTest : public ::testing::Test {
 protected:
  using Fault = bool (*)(int, std::string_view);

  void SetUp() override { ASSERT_TRUE(blocks.WriteTo(*store)); }

  void ExpectRecovery() {
    fault = SendAll;
    EXPECT_EQ(blocks.ReadFrom(*store), 3);
  }

  ValkeyServer server;
  std::atomic<Fault> fault = SendAll;
  MockServer proxy{Proxying(server.port(), [this](int client, std::string_view bytes) {
    return fault.load()(client, bytes);
  })};
  std::unique_ptr<BlockStore> store = Open(proxy.url());
  const Blocks blocks{3, 368640};
};

TEST_F(ProxyFaultTest, AStall) {
  fault = [](int, std::string_view) { return true; };
  ExpectEveryCallToFailInTime(*store, blocks);
  ExpectRecovery();
}

TEST_F(ProxyFaultTest, ATrickle) {
  fault = [](int client, std::string_view bytes) {
    for (; !bytes.empty() && SendAll(client, bytes.substr(0, 1)); bytes.remove_prefix(1)) {
      std::this_thread::sleep_for(1ms);
    }
    return bytes.empty();
  };
  const Deadline deadline = Soon();
  EXPECT_THAT(ErrorOf(blocks.ReadFrom(*store, deadline)), HasSubstr("deadline"));
  EXPECT_LT(Clock::now(), deadline + kSlack);
  ExpectRecovery();
}

TEST_F(ProxyFaultTest, ACloseInTheMiddleOfAValue) {
  fault = [](int client, std::string_view bytes) {
    return SendAll(client, bytes.substr(0, 1000)) && bytes.size() < 1000;
  };
  EXPECT_THAT(ErrorOf(blocks.ReadFrom(*store)), HasSubstr("closed"));
  EXPECT_EQ(store->stats().damaged_entries, 0);
  ExpectRecovery();
}

TEST_F(ProxyFaultTest, AnErasureThatKeepsRunningOutOfTimeStillGetsThrough) {
  const Blocks others(20000, 0, 1, /*owner=*/2);
  ASSERT_TRUE(others.WriteTo(*Open(server.url())));
  // Twenty pages, so no one call can scan them all.
  fault = [](int client, std::string_view bytes) {
    std::this_thread::sleep_for(20ms);
    return SendAll(client, bytes);
  };
  const auto erase = [&] { return store->EraseOwners({{1}}, Clock::now() + 300ms).has_value(); };
  EXPECT_FALSE(erase());
  EXPECT_TRUE(Eventually(erase));
  EXPECT_EQ(server.Call({"DBSIZE"}), "20000");
}

TEST(RemoteFault, ARefusal) {
  const Listener closed;
  ExpectEveryCallToFailInTime(*Open(closed.url()), Blocks(1));
}

TEST(RemoteFault, AStallBeforeLogin) {
  const MockServer server(WaitForHangUp);
  ExpectEveryCallToFailInTime(*Open(server.url(":pw@")), Blocks(1));
}

TEST(RemoteFault, ALateAnswerIsNotTakenForTheNextCalls) {
  std::atomic<int> num_asked = 0;
  std::atomic<bool> gave_up = false;
  const MockServer server(Answering([&](const auto&) {
    if (++num_asked > 1) return "+right\r\n";
    Eventually([&] { return gave_up.load(); });
    return "+late\r\n";
  }));
  const auto store = Open(server.url());
  while (num_asked == 0) EXPECT_FALSE(store->GetSecret({}, Soon()));
  gave_up = true;
  EXPECT_EQ(store->GetSecret({}, Patiently()), "right");
}

TEST(RemoteFault, AnAnswerTooManyIsNotTakenForTheNextCalls) {
  for (const std::string extra : {"+extra\r\n", "+ext"}) {
    const MockServer server(Answering([&](const auto&) { return "+right\r\n" + extra; }));
    const auto store = Open(server.url());
    for (int call = 0; call < 2; ++call) EXPECT_EQ(store->GetSecret({}, Patiently()), "right");
  }
}

TEST(RemoteFault, APooledConnectionThatDiedUnnoticedCostsNoCall) {
  const MockServer server([](int client) {
    const bool about_cluster = ReceiveSome(client).find("CLUSTER") != std::string::npos;
    SendAll(client, about_cluster ? "-ERR no cluster\r\n+x\r\n" : "+x\r\n");
    ReceiveSome(client);
  });
  const auto store = Open(server.url());
  for (int call = 0; call < 3; ++call) EXPECT_EQ(store->GetSecret({}, Patiently()), "x");
  EXPECT_EQ(server.num_connections(), 3);
}

TEST(RemoteFault, APeerThatStopsReadingOrHangsUpDuringAWrite) {
  const Blocks blocks(1, 32 << 20);  // More than the sockets' buffers hold.
  for (const bool hangs_up : {false, true}) {
    const MockServer server([&](int client) {
      ReceiveSome(client);
      SendAll(client, "-ERR no cluster\r\n:0\r\n");
      if (!hangs_up) WaitForHangUp(client);
    });
    const Deadline deadline = Clock::now() + 200ms;
    EXPECT_FALSE(blocks.WriteTo(*Open(server.url()), deadline));
    EXPECT_LT(Clock::now(), deadline + kSlack);
  }
}

TEST(RemoteFault, GarbageIsAnErrorAtOnce) {
  for (const char* garbage :
       {"HTTP/1.1 400 Bad Request\r\n", "*4000000000\r\n", "$-5\r\n", ":x\r\n", "%1\r\n",
        ",1.5\r\n", "*1\r\n*1\r\n*1\r\n*1\r\n*1\r\n*1\r\n*1\r\n", "*400000\r\n*400000\r\n"}) {
    const MockServer server(Answering([&](const auto&) { return garbage; }));
    EXPECT_THAT(ErrorOf(Blocks(1).ReadFrom(*Open(server.url()))), HasSubstr("malformed"))
        << garbage;
  }
  const MockServer server(Answering([](const auto&) { return "*1\r\n:1\r\n"; }));
  EXPECT_THAT(ErrorOf(Blocks(1).CountIn(*Open(server.url()))), HasSubstr("unexpected"));
}

TEST(RemoteFault, AGiganticValueIsCutOff) {
  std::atomic<int> sent_mib = 0;
  const MockServer server([&](int client) {
    SendAll(client, "$1000000000000\r\n");
    while (sent_mib < 1000 && SendAll(client, std::string(1 << 20, 'x'))) ++sent_mib;
  });
  EXPECT_THAT(ErrorOf(Open(server.url())->GetSecret({}, Patiently())), HasSubstr("too large"));
  EXPECT_LT(sent_mib, 200);
}

TEST(RemoteFault, AServerThatEchoesThePasswordDoesNotGetItLogged) {
  for (const bool accepts_login : {false, true}) {
    const MockServer server(Answering([&](const std::vector<Reply>& words) {
      return accepts_login && words[0].text == "AUTH" ? "+OK\r\n" : "-ERR \x1b with 'hunter2'\r\n";
    }));
    EXPECT_THAT(ErrorOf(Open(server.url(":hunter2@"))->GetSecret({}, Patiently())),
                AllOf(HasSubstr("server"), Not(HasSubstr("hunter2")), Not(HasSubstr("\x1b"))));
  }
}

TEST(RemoteFault, TryAgainIsObeyedAndARedirectLoopEnds) {
  std::atomic<int> num_asked = 0;
  const MockServer busy(
      Answering([&](const auto&) { return ++num_asked < 3 ? "-TRYAGAIN\r\n" : "+x\r\n"; }));
  EXPECT_EQ(Open(busy.url())->GetSecret({}, Patiently()), "x");

  std::atomic<int> port = 0;
  const MockServer loop(
      Answering([&](const auto&) { return fmt::format("-MOVED 1 :{}\r\n", port.load()); }));
  port = loop.port();
  EXPECT_THAT(ErrorOf(Open(loop.url())->GetSecret({}, Patiently())), HasSubstr("MOVED"));
}

TEST(RemoteConnections, AreBoundedSharedAndClosedOnExec) {
  const auto count_inheritable = [] {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; ++descriptor)
      count += fcntl(descriptor, F_GETFD) == 0;
    return count;
  };
  const int inheritable_before = count_inheritable();
  std::atomic<int> num_asked = 0;
  const MockServer server(Answering([&](const auto&) {
    ++num_asked;
    Eventually([&] { return num_asked >= ConnectionPool::kMaxCalls; });
    return "+x\r\n";
  }));
  const auto store = Open(server.url());
  std::vector<std::jthread> threads(2 * size_t{ConnectionPool::kMaxCalls});
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] { EXPECT_EQ(store->GetSecret({}, Patiently()), "x"); });
  }
  threads.clear();
  EXPECT_EQ(server.num_connections(), ConnectionPool::kMaxCalls);
  EXPECT_EQ(count_inheritable(), inheritable_before);
}

TEST(RemoteConnections, ContainsSendsAllNamesBeforeItNeedsAnAnswer) {
  const Blocks blocks(3000, 0);
  std::string replies;
  const MockServer server(Answering([&](const auto&) {
    replies += ":1\r\n";
    return replies.size() == 4 * blocks.names.size() ? replies : "";
  }));
  EXPECT_EQ(blocks.CountIn(*Open(server.url())), 3000);
}

}  // namespace
}  // namespace kvkeep::remote
