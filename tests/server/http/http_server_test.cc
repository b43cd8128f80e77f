#include "server/http/http_server.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <list>
#include <stdexcept>
#include <thread>

#include "server/http/raw_client.h"

namespace kvkeep {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr std::string_view kPing = "GET /ping HTTP/1.1\r\n\r\n";

std::string EchoAs(std::string_view tenant, size_t body_bytes) {
  return fmt::format("POST /echo HTTP/1.1\r\nKey: {}\r\nContent-Length: {}\r\n\r\n{}", tenant,
                     body_bytes, std::string(body_bytes, 'x'));
}

class HttpServerTest : public testing::Test {
 protected:
  void Start(const HttpLimits& limits = {}) {
    server = HttpServer::Bind("127.0.0.1", 0, limits).value();
    port = server->port();
    const auto ping = [](auto&, auto& responder) { responder.Send({.body = "pong"}); };
    const auto echo = [](auto& request, auto& responder) {
      responder.Send({.body = "<" + request.body + ">"});
    };
    const auto hold = [this](auto&, auto& responder) {
      responder.OnAbandoned([this] { abandoned.set_value(); });
      held.set_value(responder);
    };
    const auto block = [this](auto&, auto& responder) {
      unblocked.wait(false);
      responder.Send({.body = "unblocked"});
    };
    const auto fail = [](auto&, auto&) { throw std::runtime_error("secret"); };
    const auto tenant_of = [this](const HttpRequest& head) -> std::optional<std::string> {
      if (has_keys && head.Header("key").empty()) return std::nullopt;
      return std::string(head.Header("key"));
    };
    server->Serve({.routes = {{"GET", "/ping", Route::Thread::kIo, ping},
                              {"POST", "/echo", Route::Thread::kWorker, echo},
                              {"POST", "/hold", Route::Thread::kWorker, hold},
                              {"POST", "/block", Route::Thread::kWorker, block},
                              {"POST", "/fail", Route::Thread::kWorker, fail}},
                   .format_error =
                       [](int status, std::string_view message) {
                         return HttpResponse{status, "", std::string(message) + "$"};
                       },
                   .tenant_of = tenant_of,
                   .has_several_tenants = has_keys});
    io_thread = std::jthread([this] { server->Run(); });
  }

  void TearDown() override { server->Drain(); }

  Responder Hold(RawClient& client, std::string_view request = "POST /hold HTTP/1.1\r\n\r\n") {
    client.Send(request);
    return held.get_future().get();
  }

  bool WasAbandoned() { return abandoned.get_future().wait_for(30s) == std::future_status::ready; }

  std::unique_ptr<HttpServer> server;
  uint16_t port = 0;
  bool has_keys = false;  // If so, the header `key` is the tenant.
  std::promise<Responder> held;
  std::promise<void> abandoned;
  std::atomic<bool> unblocked = false;
  std::jthread io_thread;
};

TEST_F(HttpServerTest, AnswersPipelinedRequestsInOrderOnOneConnection) {
  Start();
  RawClient client(port);
  client.Send(Post("/echo", "one") + "\r\n" + std::string(kPing) + Post("/echo?a=b", "two"));
  EXPECT_THAT(client.Read("<two>"), testing::ContainsRegex("<one>HTTP.*pongHTTP.*<two>$"));
}

TEST_F(HttpServerTest, ReadsAChunkedBodyThatArrivesAByteAtATime) {
  Start();
  RawClient client(port);
  for (const char byte :
       std::string_view("POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
                        "2\r\nab\r\n1\r\nc\r\n0\r\n\r\n")) {
    client.Send({&byte, 1});
    std::this_thread::yield();
  }
  EXPECT_THAT(client.Read(">"), EndsWith("<abc>"));
}

TEST_F(HttpServerTest, InvitesTheBodyOnlyIfItIsWithinTheLimit) {
  Start({.max_body_bytes = 4});
  const auto head = [](int size) {
    return fmt::format("POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n",
                       size);
  };
  RawClient client(port);
  EXPECT_EQ(client.Send(head(4)).Read("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  EXPECT_THAT(client.Send("four").Read(">"), EndsWith("<four>"));
  EXPECT_THAT(client.Send(head(5)).Read(), StartsWith("HTTP/1.1 413"));
}

TEST_F(HttpServerTest, RefusesBadAndOversizedRequestsWithAReasonThatArrives) {
  Start({.max_header_bytes = 1000, .max_body_bytes = 1000});
  const std::string chunked = "POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  for (const auto& [request, status] : std::vector<std::pair<std::string, std::string>>{
           {"nonsense\r\n\r\n", "400"},
           {"POST /echo HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400"},
           {Post("/echo", std::string(8 << 20, 'x')), "413"},
           {chunked + "3e9\r\n", "413"},
           {chunked + "1;" + std::string(2000, 'x'), "431"},
           {"GET /ping HTTP/1.1\r\nA: " + std::string(2000, 'x'), "431"}}) {
    EXPECT_THAT(RawClient(port).Send(request).Read(),
                AllOf(StartsWith("HTTP/1.1 " + status), EndsWith("$")));
  }
}

TEST_F(HttpServerTest, RoutesByPathAndMethod) {
  Start();
  RawClient client(port);
  EXPECT_THAT(client.Send(Post("/absent", "")).Read("$"), StartsWith("HTTP/1.1 404"));
  EXPECT_THAT(client.Send(Post("/ping", "")).Read("$"),
              AllOf(StartsWith("HTTP/1.1 405"), HasSubstr("Allow: GET\r\n")));
  EXPECT_THAT(client.Send(Post("/fail", "")).Read("$"),
              AllOf(StartsWith("HTTP/1.1 500"), Not(HasSubstr("secret"))));
  EXPECT_THAT(client.Send("HEAD /ping HTTP/1.1\r\nConnection: close\r\n\r\n").Read(),
              EndsWith("Content-Length: 4\r\n\r\n"));
}

TEST_F(HttpServerTest, StreamsToHttp10WithoutChunks) {
  Start();
  RawClient client(port);
  const Responder responder = Hold(client, "POST /hold HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  responder.BeginEvents();
  responder.Relay("data: a\n\n");
  responder.EndEvents();
  EXPECT_THAT(client.Read(),
              AllOf(HasSubstr("Connection: close"), EndsWith("\r\n\r\ndata: a\n\n")));
}

TEST_F(HttpServerTest, FillsASilentStreamWithCommentsAndThenTakesAnotherRequest) {
  Start({.heartbeat = 5ms});
  RawClient client(port);
  const Responder responder = Hold(client);
  responder.BeginEvents();
  const std::string comment = "e\r\n: keep-alive\n\n\r\n";
  EXPECT_THAT(client.Read(comment + comment), HasSubstr(comment + comment));
  responder.EndEvents();
  EXPECT_THAT(client.Read("0\r\n\r\n"), EndsWith("0\r\n\r\n"));
  responder.Relay("data: late\n\n");
  EXPECT_THAT(client.Send(kPing).Read("pong"), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, NoticesAClientThatLeavesBeforeAnythingWasSent) {
  Start();
  {
    RawClient client(port);
    Hold(client);
  }
  EXPECT_TRUE(WasAbandoned());
}

TEST_F(HttpServerTest, DropsAStreamThatOutgrowsWhatItsClientReads) {
  Start({.max_unsent_event_bytes = 1 << 16, .write_timeout = 1h});
  RawClient client(port);
  const Responder responder = Hold(client);
  responder.BeginEvents();
  for (int i = 0; i < 32; ++i) responder.Relay(std::string(1 << 20, 'x'));
  EXPECT_TRUE(WasAbandoned());
}

TEST_F(HttpServerTest, DropsAClientThatAcceptsNoBytes) {
  Start({.write_timeout = 20ms});
  RawClient client(port);
  Hold(client).Send({.body = std::string(32 << 20, 'x')});
  server->Drain();
  io_thread.join();
  EXPECT_LT(client.Read().size(), 32 << 20);
}

TEST_F(HttpServerTest, TimesOutIdleConnections) {
  Start({.idle_timeout = 10ms});
  EXPECT_EQ(RawClient(port).Read(), "");
}

TEST_F(HttpServerTest, TimesOutSlowRequestsButNotSlowHandlers) {
  Start({.request_timeout = 20ms});
  RawClient waiting(port);
  const Responder responder = Hold(waiting);
  for (const char* start : {"GET /pi", "POST /echo HTTP/1.1\r\nContent-Length: 9\r\n\r\nab"}) {
    EXPECT_THAT(RawClient(port).Send(start).Read(), StartsWith("HTTP/1.1 408"));
  }
  responder.Send({.body = "at last"});
  EXPECT_THAT(waiting.Read("at last"), EndsWith("at last"));
}

TEST_F(HttpServerTest, RefusesConnectionsOverTheLimit) {
  Start({.max_connections = 1});
  RawClient first(port);
  EXPECT_THAT(first.Send(kPing).Read("pong"), EndsWith("pong"));
  EXPECT_THAT(RawClient(port).Send(kPing).Read(), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(first.Send(kPing).Read("pong"), EndsWith("pong"));
}

TEST_F(HttpServerTest, BoundsTheBodiesThatItHoldsAtOnce) {
  Start({.max_total_body_bytes = 1000, .small_body_bytes = 0});
  RawClient client(port);
  for (int i = 0; i < 20; ++i) {
    EXPECT_THAT(client.Send(Post("/echo", std::string(100, 'x'))).Read(">"), EndsWith("x>"));
  }
  EXPECT_THAT(client.Send(Post("/echo", std::string(1001, 'x'))).Read(),
              StartsWith("HTTP/1.1 503"));
}

TEST_F(HttpServerTest, ConnectionsWithNoKeyMakeWayAndNeverTakeATenants) {
  has_keys = true;
  Start({.max_connections = 4, .max_keyless_connections = 2});
  RawClient early(port);
  EXPECT_THAT(early.Send(EchoAs("a", 1)).Read(">"), EndsWith("<x>"));
  std::list<RawClient> keyless;
  for (int i = 0; i < 9; ++i) keyless.emplace_back(port).Send(i % 2 == 0 ? "" : "GET /pi");
  EXPECT_THAT(RawClient(port).Send(EchoAs("a", 1)).Read(">"), EndsWith("<x>"));
  EXPECT_THAT(early.Send(EchoAs("a", 1)).Read(">"), EndsWith("<x>"));
  EXPECT_EQ(keyless.front().Read(), "");
  EXPECT_THAT(keyless.back().Send(kPing).Read("pong"), EndsWith("pong"));
}

TEST_F(HttpServerTest, OneTenantLeavesConnectionsForAnother) {
  has_keys = true;
  Start({.max_connections = 8});
  std::list<RawClient> clients;
  for (int i = 0; i < 6; ++i) {
    EXPECT_THAT(clients.emplace_back(port).Send(EchoAs("a", 1)).Read(">"), EndsWith("<x>"));
  }
  EXPECT_THAT(RawClient(port).Send(EchoAs("a", 1)).Read(), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(RawClient(port).Send(EchoAs("b", 1)).Read(">"), EndsWith("<x>"));
}

TEST_F(HttpServerTest, OneTenantLeavesBodyMemoryForAnotherAndForItsOwnSmallRequests) {
  has_keys = true;
  Start({.max_total_body_bytes = 1000, .small_body_bytes = 10});
  RawClient unfinished(port);
  const std::string request = EchoAs("a", 750);
  unfinished.Send(request.substr(0, request.size() - 1));
  EXPECT_THAT(RawClient(port).Send(kPing).Read("pong"), EndsWith("pong"));
  EXPECT_THAT(RawClient(port).Send(EchoAs("a", 11)).Read(), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(RawClient(port).Send(EchoAs("a", 10)).Read(">"), EndsWith("x>"));
  EXPECT_THAT(RawClient(port).Send(EchoAs("b", 150)).Read(">"), EndsWith("x>"));
  EXPECT_THAT(RawClient(port).Send(EchoAs("", 11)).Read(), StartsWith("HTTP/1.1 413"));
}

TEST_F(HttpServerTest, AnswersAllThatACallerWithNoKeySendsAhead) {
  has_keys = true;
  Start();
  std::string requests;
  for (int i = 0; i < 50; ++i) requests += kPing;
  RawClient client(port);
  EXPECT_THAT(client.Send(requests + Post("/echo", "last")).Read("<last>"), EndsWith("<last>"));
}

TEST_F(HttpServerTest, SkipsARequestWhoseClientLeftBeforeItsHandlerBegan) {
  Start();
  std::list<RawClient> blocked;
  for (int i = 0; i < 8; ++i) blocked.emplace_back(port).Send(Post("/block", ""));
  EXPECT_THAT(RawClient(port).Send(kPing).Read("pong"), EndsWith("pong"));
  RawClient leaving(port);
  leaving.Send(Post("/hold", "")).StopSending();
  EXPECT_EQ(leaving.Read(), "");
  unblocked = true;
  unblocked.notify_all();
  EXPECT_THAT(RawClient(port).Send(Post("/echo", "later")).Read(">"), EndsWith("<later>"));
  EXPECT_EQ(held.get_future().wait_for(0s), std::future_status::timeout);
}

TEST_F(HttpServerTest, AnswersOtherTenantsAndSizesWhileOnesHandlersAreStuck) {
  has_keys = true;
  Start();
  std::list<RawClient> blocked;
  for (int i = 0; i < 16; ++i) {
    blocked.emplace_back(port).Send("POST /block HTTP/1.1\r\nKey: a\r\n\r\n");
  }
  EXPECT_THAT(RawClient(port).Send(EchoAs("b", 1)).Read(">"), EndsWith("<x>"));
  EXPECT_THAT(RawClient(port).Send(EchoAs("a", 5000)).Read(">"), EndsWith("x>"));
  unblocked = true;
  unblocked.notify_all();
}

TEST_F(HttpServerTest, AnswersQuickRoutesWhileEveryWorkerIsBusy) {
  Start();
  std::list<RawClient> blocked;
  for (int i = 0; i < 16; ++i) blocked.emplace_back(port).Send(Post("/block", ""));
  EXPECT_THAT(RawClient(port).Send(kPing).Read("pong"), EndsWith("pong"));
  unblocked = true;
  unblocked.notify_all();
  for (RawClient& client : blocked) EXPECT_THAT(client.Read("unblocked"), EndsWith("unblocked"));
}

TEST_F(HttpServerTest, DrainingClosesIdleConnectionsAndFinishesTheRest) {
  Start({.drain_idle_timeout = 0ms});
  RawClient idle(port);
  RawClient busy(port);
  const Responder responder = Hold(busy);
  server->Drain();
  EXPECT_EQ(idle.Read(), "");
  EXPECT_FALSE(RawClient(port).connected());
  responder.Send({.body = "done"});
  EXPECT_THAT(busy.Read(), AllOf(HasSubstr("Connection: close"), EndsWith("done")));
  io_thread.join();
}

TEST_F(HttpServerTest, DrainingWaitsForTheRequestOfAClientThatHasJustConnectedOrBeenAnswered) {
  Start({.drain_idle_timeout = 1h});
  RawClient answered(port);
  answered.Send(kPing).Read("pong");
  RawClient connected(port);
  server->Drain();
  while (RawClient(port).connected()) std::this_thread::yield();
  for (RawClient* client : {&answered, &connected}) {
    EXPECT_THAT(client->Send(kPing).Read(),
                AllOf(HasSubstr("Connection: close"), EndsWith("pong")));
  }
  io_thread.join();
}

}  // namespace
}  // namespace kvkeep
