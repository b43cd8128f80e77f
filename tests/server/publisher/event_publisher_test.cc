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
  const TempDir folder;
  std::ofstream(folder.path() / "file") << "precious";
  EXPECT_THAT(Describe(ToText("ipc://" + (folder.path() / "file").string()), "::1"),
              HasSubstr("no socket"));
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
  const KvEventsConfig config{.endpoint = {"ipc://" + (folder.path() / "events").string()},
                              .max_queue_size = 1};
  const auto publisher =
      KvEventPublisher::Open(config,
                             {.buffer_bytes = 0, .queued_bytes = 0, .snapshot_interval = {}})
          .value();
  zmq::context_t context;
  zmq::socket_t stalled(context, zmq::socket_type::sub);
  stalled.set(zmq::sockopt::rcvhwm, 1);
  stalled.set(zmq::sockopt::subscribe, "");
  stalled.connect(config.endpoint.address);
  while (publisher->stats().snapshots == 0) std::this_thread::yield();

  while (publisher->stats().overflows == 0) publisher->Publish({.events = {ChainOf(100)}});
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
  while (publisher->stats().snapshots == 0) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds(2));

  zmq::socket_t asker(context, zmq::socket_type::req);
  asker.connect(publisher->config().replay_endpoint.address);
  asker.send(zmq::buffer(std::string(8, '\0')));
  ASSERT_TRUE(asker.recv(frame) && asker.recv(frame));
  EXPECT_EQ(frame.to_string(), std::string(8, '\xff'));  // Only the end.
}

}  // namespace
}  // namespace kvkeep
