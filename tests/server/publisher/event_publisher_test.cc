#include "server/publisher/event_publisher.h"

#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>
#include <zmq.hpp>

#include "lib/json/json.h"
#include "server/publisher/event_encoding.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

using testing::HasSubstr;

Result<std::optional<KvEventsConfig>> ParseEnabled(const std::string& more,
                                                   const std::string& host = "127.0.0.1") {
  return ParseKvEventsConfig(R"({"enable_kv_cache_events": true)" + more + "}", host);
}

std::string Describe(const std::string& endpoint, const std::string& host) {
  const auto config = ParseEnabled(R"(, "endpoint": )" + endpoint, host);
  if (!config) return config.error().message;
  const EventEndpoint& parsed = config->value().endpoint;
  return (parsed.binds ? "bind " : "connect ") + parsed.address + (parsed.is_local ? "" : " far");
}

KvEvent ChainOf(int32_t blocks, uint64_t first_hash = 1) {
  KvEvent event{.block_hashes = std::vector<uint64_t>(blocks),
                .tokens = std::vector<Token>(size_t{16} * blocks, 100'000)};
  std::iota(event.block_hashes.begin(), event.block_hashes.end(), first_hash);
  return event;
}

std::string IpcIn(const TempDir& folder, const char* name) {
  return "ipc://" + (folder.path() / name).string();
}

void WaitFor(const KvEventPublisher& publisher, int64_t KvEventStats::* stat, int64_t least) {
  while (publisher.stats().*stat < least)
    std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void PublishAndWait(KvEventPublisher& publisher, KvEvent event) {
  const int64_t before = publisher.stats().batches;
  publisher.Publish({.events = {std::move(event)}});
  WaitFor(publisher, &KvEventStats::batches, before + 1);
}

// It reads next to nothing.
zmq::socket_t ReplayClient(zmq::context_t& context, const KvEventsConfig& config) {
  zmq::socket_t client(context, zmq::socket_type::dealer);
  client.set(zmq::sockopt::linger, 0);
  client.set(zmq::sockopt::rcvhwm, 1);
  client.connect(config.replay_endpoint.address);
  return client;
}

void AskReplay(zmq::socket_t& client, const std::string& number = std::string(8, '\0')) {
  client.send(zmq::const_buffer(), zmq::send_flags::sndmore);
  client.send(zmq::buffer(number));
}

TEST(KvEventsConfig, IsOffUnlessAskedFor) {
  EXPECT_TRUE(ParseEnabled("").value());
  EXPECT_FALSE(ParseEnabled(R"(, "publisher": "null")").value());
  EXPECT_FALSE(ParseKvEventsConfig(R"({"publisher": "zmq"})", "127.0.0.1").value());
}

TEST(KvEventsConfig, LeavesLoopbackOnlyWhenTold) {
  EXPECT_EQ(Describe("null", "0.0.0.0"), "bind tcp://127.0.0.1:5557");
  EXPECT_EQ(Describe(R"("tcp://*:5557")", "localhost"), "bind tcp://127.0.0.1:5557");
  EXPECT_EQ(Describe(R"("tcp://*:1")", "::1"), "bind tcp://[::1]:1");
  EXPECT_EQ(Describe(R"("tcp://*:1")", "0.0.0.0"), "bind tcp://0.0.0.0:1 far");
  EXPECT_EQ(Describe(R"("tcp://[::]:1")", "127.0.0.1"), "bind tcp://[::]:1 far");
  EXPECT_EQ(Describe(R"("tcp://127.0.0.1:1")", "0.0.0.0"), "connect tcp://127.0.0.1:1");
  EXPECT_EQ(Describe(R"("tcp://indexer.test:1")", "::1"), "connect tcp://indexer.test:1 far");
}

TEST(KvEventsConfig, RefusesWhatItCannotHonour) {
  for (const char* endpoint : {R"("")", R"("tcp://*")", R"("tcp://:1")", R"("tcp://*:65536")"}) {
    EXPECT_THAT(Describe(endpoint, "::1"), HasSubstr("must be tcp://HOST:PORT"));
  }
  EXPECT_THAT(Describe(R"("tcp://127.0.0.1:0")", "::1"), HasSubstr("needs a port"));
  for (const char* text : {"{", "[]", "true", R"({"enable_kv_cache_events": "true"})"}) {
    EXPECT_FALSE(ParseKvEventsConfig(text, "::1")) << text;
  }
  const TempDir folder;
  std::ofstream(folder.path() / "file") << "precious";
  EXPECT_THAT(Describe(ToText(IpcIn(folder, "file")), "::1"), HasSubstr("no socket"));
  EXPECT_THAT(ParseEnabled(R"(, "hwm": -1)").error().message, HasSubstr("hwm"));
  EXPECT_THAT(ParseEnabled(R"(, "replay_endpoint": "tcp://*:5557")").error().message,
              HasSubstr("must differ"));
}

TEST(EncodeKvEvents, CutsALongChainAndManyEventsIntoPayloadsThatFollowOn) {
  std::vector<KvEvent> events = {ChainOf(4000)};
  for (uint64_t hash = 4001; hash <= 5100; ++hash) {
    events.emplace_back(ChainOf(1, hash)).parent_hash = hash - 1;
  }
  const std::vector<std::string> payloads = EncodeKvEvents(events);
  EXPECT_EQ(payloads.size(), 3);
  Json last;
  for (const std::string& payload : payloads) {
    const Json batch = Json::from_msgpack(payload);
    for (const Json& event : batch[1]) {
      EXPECT_EQ(event["parent_block_hash"], std::exchange(last, event["block_hashes"].back()));
      EXPECT_EQ(event["token_ids"].size(), 16 * event["block_hashes"].size());
    }
  }
  EXPECT_EQ(last, 5100);
}

TEST(KvEventPublisher, DropsASubscriberThatStopsReadingAndLetsItStartAfresh) {
  const TempDir folder;
  const KvEventsConfig config{.endpoint = {IpcIn(folder, "events")}};
  const auto publisher =
      KvEventPublisher::Open(config,
                             {.buffer_bytes = 0, .queued_bytes = 0, .snapshot_interval = {}})
          .value();
  zmq::context_t context;
  zmq::socket_t stalled(context, zmq::socket_type::sub);
  stalled.set(zmq::sockopt::rcvhwm, 1);
  stalled.set(zmq::sockopt::subscribe, "");
  stalled.connect(config.endpoint.address);
  WaitFor(*publisher, &KvEventStats::snapshots, 1);

  while (publisher->stats().overflows == 0) PublishAndWait(*publisher, ChainOf(100));
  while (publisher->stats().snapshots == 1) {
    if (zmq::message_t frame; !stalled.recv(frame, zmq::recv_flags::dontwait)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  EXPECT_EQ(publisher->stats().blocks, 100);
}

TEST(KvEventPublisher, ConnectsToASubscriberAndForgetsWhatIsPastTheTtl) {
  zmq::context_t context;
  zmq::socket_t indexer(context, zmq::socket_type::sub);
  indexer.set(zmq::sockopt::subscribe, "kv@");
  indexer.bind("tcp://127.0.0.1:0");
  const KvEventsConfig config{.endpoint = {indexer.get(zmq::sockopt::last_endpoint), false},
                              .replay_endpoint = {"tcp://127.0.0.1:0"},
                              .topic = "kv@pod@model"};
  const auto publisher =
      KvEventPublisher::Open(config, {.ttl = std::chrono::milliseconds(1)}).value();
  zmq::message_t frame;
  ASSERT_TRUE(indexer.recv(frame));
  EXPECT_EQ(frame.to_string(), "kv@pod@model");
  WaitFor(*publisher, &KvEventStats::snapshots, 1);
  std::this_thread::sleep_for(std::chrono::milliseconds(2));

  zmq::socket_t asker(context, zmq::socket_type::req);
  asker.connect(publisher->config().replay_endpoint.address);
  asker.send(zmq::buffer(std::string(8, '\0')));
  ASSERT_TRUE(asker.recv(frame) && asker.recv(frame));
  EXPECT_EQ(frame.to_string(), std::string(8, '\xff'));  // Only the end.
}

TEST(KvEventPublisher, KeepsNothingForASubscriberThatIsAway) {
  const TempDir folder;
  const KvEventsConfig config{.endpoint = {IpcIn(folder, "indexer"), false}};
  const auto publisher = KvEventPublisher::Open(config, {.snapshot_interval = {}}).value();
  const auto visit = [&] {
    zmq::context_t context;
    zmq::socket_t indexer(context, zmq::socket_type::sub);
    indexer.set(zmq::sockopt::subscribe, "");
    indexer.bind(config.endpoint.address);
    std::string heard;
    for (int clears = 0; clears < 2;) {
      zmq::message_t frame;
      if (indexer.recv(frame)) heard += frame.to_string_view();
      clears += frame.to_string_view().find("AllBlocksCleared") != std::string::npos ? 1 : 0;
    }
    return heard;
  };
  PublishAndWait(*publisher, ChainOf(1));
  EXPECT_THAT(visit(), HasSubstr("token_ids"));
  for (int step = 0; step < 50; ++step) PublishAndWait(*publisher, ChainOf(1));
  PublishAndWait(*publisher, {.kind = KvEvent::Kind::kRemoved, .block_hashes = {1}});
  EXPECT_THAT(visit(), testing::Not(HasSubstr("token_ids")));
}

TEST(KvEventPublisher, JoinsBatchesWhenItsQueueIsFull) {
  const TempDir folder;
  const auto publisher =
      KvEventPublisher::Open({.endpoint = {IpcIn(folder, "events")}, .max_queue_size = 1}).value();
  int64_t sent = 0;
  while (publisher->stats().batches == sent && sent < 10'000) {
    for (int step = 0; step < 100; ++step) publisher->Publish({.events = {ChainOf(1, ++sent)}});
    WaitFor(*publisher, &KvEventStats::blocks, sent);
  }
  EXPECT_LT(publisher->stats().batches, sent);
}

TEST(KvEventPublisher, PassesOverMalformedReplaysAndPausesBetweenOthers) {
  const TempDir folder;
  const KvEventsConfig config{.endpoint = {IpcIn(folder, "events")},
                              .replay_endpoint = {IpcIn(folder, "replay")}};
  const auto publisher =
      KvEventPublisher::Open(config, {.replay_interval = std::chrono::hours(1)}).value();
  zmq::context_t context;
  zmq::socket_t client = ReplayClient(context, config);
  client.send(zmq::str_buffer("no empty frame"));
  AskReplay(client, "short");
  for (int request = 0; request < 10; ++request) AskReplay(client);
  WaitFor(*publisher, &KvEventStats::replays, 1);
  for (int step = 0; step < 50; ++step) PublishAndWait(*publisher, ChainOf(1));
  EXPECT_EQ(publisher->stats().replays, 1);
}

TEST(KvEventPublisher, CountsWhatWaitsForEachReplayClient) {
  const TempDir folder;
  const KvEventsConfig config{.endpoint = {IpcIn(folder, "events")},
                              .replay_endpoint = {IpcIn(folder, "replay")},
                              .topic = std::string(1000, 't')};
  const auto publisher =
      KvEventPublisher::Open(config, {.buffer_bytes = 256 << 10, .queued_bytes = 2 << 20}).value();
  for (int step = 0; step < 1000; ++step) publisher->Publish({.events = {ChainOf(1)}});
  WaitFor(*publisher, &KvEventStats::batches, 1000);
  zmq::context_t context;
  std::vector<zmq::socket_t> clients;
  for (const int64_t overflows : {0, 1}) {  // Each replay has 1.2 MiB of its own.
    AskReplay(clients.emplace_back(ReplayClient(context, config)));
    WaitFor(*publisher, &KvEventStats::replays, std::ssize(clients));
    EXPECT_EQ(publisher->stats().overflows, overflows);
  }
}

TEST(KvEventPublisher, ReplacesASocketFileOnlyIfNobodyListensOnIt) {
  const TempDir folder;
  const KvEventsConfig config{.endpoint = {IpcIn(folder, "events")}};
  auto first = KvEventPublisher::Open(config).value();
  const auto second = KvEventPublisher::Open(config);
  ASSERT_FALSE(second);
  EXPECT_THAT(second.error().message, HasSubstr("another program is using it"));
  first.reset();
  EXPECT_TRUE(KvEventPublisher::Open(config));
}

}  // namespace
}  // namespace kvkeep
