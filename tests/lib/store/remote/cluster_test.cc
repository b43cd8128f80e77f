#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <deque>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "lib/store/remote/blocks.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/slot_map.h"
#include "lib/store/remote/valkey_server.h"

namespace kvkeep::remote {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using std::to_string;
using ::testing::HasSubstr;

constexpr int kSlotsPerNode = kNumSlots / 3 + 1;

// Three primaries that hold 90 blocks. The store's URL names the first.
class ClusterTest : public ::testing::Test {
 protected:
  // A node refuses to serve for its first two seconds, so those of all tests spend them together.
  static void SetUpTestSuite() {
    unused.resize(::testing::UnitTest::GetInstance()->current_test_suite()->test_to_run_count());
    for (std::deque<ValkeyServer>& cluster : unused) {
      for (int first = 0; first < kNumSlots; first += kSlotsPerNode) {
        const int last = std::min(first + kSlotsPerNode, kNumSlots) - 1;
        const ValkeyServer& node = StartNode(cluster);
        node.Call({"CLUSTER", "SET-CONFIG-EPOCH", to_string(cluster.size())});
        ASSERT_EQ(node.Call({"CLUSTER", "ADDSLOTSRANGE", to_string(first), to_string(last)}), "OK");
      }
    }
  }

  void SetUp() override {
    nodes.swap(unused.front());
    unused.pop_front();
    ASSERT_NO_FATAL_FAILURE(Meet());
    store = Open(nodes[0].url());
    ASSERT_EQ(ErrorOf(blocks.WriteTo(*store)), "");
  }

  static ValkeyServer& StartNode(std::deque<ValkeyServer>& cluster) {
    return cluster.emplace_back(std::vector<std::string>{
        "--cluster-enabled", "yes", "--cluster-require-full-coverage", "no",
        "--cluster-allow-replica-migration", "no", "--repl-diskless-sync-delay", "0", "--hz", "100",
        "--cluster-ping-interval", "100"});
  }

  void Meet() {
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        nodes[i].Call({"CLUSTER", "MEET", "127.0.0.1", to_string(nodes[j].port()),
                       to_string(nodes[j].bus_port())});
      }
    }
    for (const ValkeyServer& node : nodes) {
      ASSERT_TRUE(Eventually([&] {
        const std::string info = node.Call({"CLUSTER", "INFO"});
        const std::string known = node.Call({"CLUSTER", "NODES"});
        return info.find("state:ok") != info.npos && info.find("slots_ok:16384") != info.npos &&
               std::ranges::all_of(
                   nodes, [&](auto& other) { return known.find(Id(other)) != known.npos; });
      }));
    }
  }

  static std::string Id(const ValkeyServer& node) { return node.Call({"CLUSTER", "MYID"}); }
  static size_t NumKeys(const ValkeyServer& node) { return std::stoi(node.Call({"DBSIZE"})); }

  int64_t Total(const std::string& label) const {
    int64_t total = 0;
    for (const ValkeyServer& node : nodes) total += node.Stat(label);
    return total;
  }

  // Calls `midway` when the keys have moved and the slot has not.
  void MoveSlot(int number, const ValkeyServer& to, const std::function<void()>& midway) {
    const ValkeyServer& from = nodes[number / kSlotsPerNode];
    const std::string slot = to_string(number);
    ASSERT_EQ(to.Call({"CLUSTER", "SETSLOT", slot, "IMPORTING", Id(from)}), "OK");
    ASSERT_EQ(from.Call({"CLUSTER", "SETSLOT", slot, "MIGRATING", Id(to)}), "OK");
    std::istringstream keys(from.Call({"CLUSTER", "GETKEYSINSLOT", slot, "1000"}));
    for (std::string key; keys >> key;) {
      from.Call({"MIGRATE", "127.0.0.1", to_string(to.port()), key, "0", "60000"});
    }
    midway();
    ASSERT_EQ(to.Call({"CLUSTER", "SETSLOT", slot, "NODE", Id(to)}), "OK");
    for (const ValkeyServer& node : nodes) node.Call({"CLUSTER", "SETSLOT", slot, "NODE", Id(to)});
  }

  static inline std::deque<std::deque<ValkeyServer>> unused;
  std::deque<ValkeyServer> nodes;
  std::unique_ptr<BlockStore> store;
  const Blocks blocks{90};
};

TEST_F(ClusterTest, KeysSpreadAndGoStraightToTheirNodesAndAreErasedOnAll) {
  for (const ValkeyServer& node : nodes) EXPECT_GT(NumKeys(node), 15);
  const int64_t moved = Total("errorstat_MOVED:count=");
  EXPECT_EQ(blocks.ReadFrom(*store), 90);
  for (uint8_t i = 0; i < 9; ++i) EXPECT_EQ(store->SwapSecret({i}, "", "x", Patiently()), true);
  EXPECT_EQ(Total("errorstat_MOVED:count="), moved);

  ASSERT_EQ(ErrorOf(Open(nodes[1].url())->EraseOwners({{1}}, Patiently())), "");
  EXPECT_EQ(NumKeys(nodes[0]) + NumKeys(nodes[1]) + NumKeys(nodes[2]), 9);
}

TEST_F(ClusterTest, SecretsAreListedLimitsAppliedAndErasuresSavedOnEveryNode) {
  for (uint8_t i = 0; i < 9; ++i) ASSERT_EQ(store->SwapSecret({i}, "", "x", Patiently()), true);
  store = Open(nodes[1].url(), {.ttl = 1h});
  EXPECT_EQ(store->ListSecrets(Patiently()).value().value().size(), 9);

  const int64_t quota_bytes = 30 * (8192 + kHeaderBytes);
  const Blocks late(10, 8192, 1);
  ASSERT_EQ(store->EnforceLimits({{{1}, quota_bytes}}, Patiently()), true);
  ASSERT_EQ(ErrorOf(store->Write(late.blocks, quota_bytes, Patiently())), "");
  EXPECT_EQ(blocks.CountIn(*store), 20);
  EXPECT_EQ(late.ReadFrom(*store), 10);

  for (const ValkeyServer& node : nodes) node.Call({"SAVE"});
  ASSERT_EQ(ErrorOf(store->EraseOwners({{1}}, Patiently())), "");
  ASSERT_EQ(RunToEnd([&] { return store->PersistErasures(Patiently()); }), "");
  for (ValkeyServer& node : nodes) node.Restart();
  EXPECT_EQ(NumKeys(nodes[0]) + NumKeys(nodes[1]) + NumKeys(nodes[2]), 9);
}

TEST_F(ClusterTest, ReshardingToANewNodeLosesNoReadOrWrite) {
  const ValkeyServer& joined = StartNode(nodes);
  ASSERT_NO_FATAL_FAILURE(Meet());
  const int64_t moved = Total("errorstat_MOVED:count=");
  const Blocks late(1, 8192, -1);
  std::atomic<int> num_series = 0;
  {
    const std::jthread reader([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) ASSERT_EQ(blocks.ReadFrom(*store), 90);
    });
    const std::jthread writer([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        ASSERT_EQ(ErrorOf(Blocks(4, 4096, ++num_series).WriteTo(*store)), "");
      }
    });
    for (size_t i = 0; i < 20; ++i) {
      const int slot = SlotOf(BlockKey(blocks.names[i]));
      MoveSlot(slot, joined, [&] { EXPECT_EQ(blocks.CountIn(*store), 90); });
    }
    MoveSlot(SlotOf(BlockKey(late.names[0])), joined, [&] { EXPECT_TRUE(late.WriteTo(*store)); });
  }
  EXPECT_EQ(late.ReadFrom(*store), 1);
  for (int series = 1; series <= num_series; ++series) {
    ASSERT_EQ(Blocks(4, 4096, series).ReadFrom(*store), 4);
  }
  EXPECT_GE(NumKeys(joined), 21);
  EXPECT_GE(Total("errorstat_ASK:count="), 22);
  EXPECT_GT(Total("errorstat_MOVED:count="), moved);
  ASSERT_EQ(ErrorOf(store->EraseOwners({{1}}, Patiently())), "");
  for (const ValkeyServer& node : nodes) EXPECT_EQ(NumKeys(node), 0);
}

TEST_F(ClusterTest, ADeadNodeHidesOnlyItsOwnBlocksEvenIfTheUrlNamesIt) {
  const size_t num_left = 90 - NumKeys(nodes[0]);
  nodes[0].Kill();
  EXPECT_EQ(blocks.CountIn(*store), num_left);
  size_t num_read = 0;
  const Status read = store->Read(blocks.names, Patiently(), [&](auto, auto&) { ++num_read; });
  EXPECT_THAT(ErrorOf(read), HasSubstr(to_string(nodes[0].port())));
  EXPECT_EQ(num_read, num_left);

  EXPECT_FALSE(Blocks(30, 4096, 1).WriteTo(*store));
  EXPECT_GT(NumKeys(nodes[1]) + NumKeys(nodes[2]), num_left);
  EXPECT_FALSE(store->EraseOwners({{1}}, Patiently()));
  EXPECT_EQ(NumKeys(nodes[1]) + NumKeys(nodes[2]), 0);
}

TEST_F(ClusterTest, AStalledNodeIsLeftAloneForAWhileAndThenUsedAgain) {
  const size_t num_left = 90 - NumKeys(nodes[1]);
  nodes[1].Signal(SIGSTOP);
  EXPECT_TRUE(Eventually([&] {
    const Deadline deadline = std::chrono::steady_clock::now() + 200ms;
    return blocks.CountIn(*store, deadline) == num_left &&
           std::chrono::steady_clock::now() < deadline;
  }));
  nodes[1].Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return blocks.ReadFrom(*store) == 90; }));
}

TEST_F(ClusterTest, ANodeThatLeftButStillRunsIsGivenUp) {
  const std::string id = Id(nodes[2]);
  nodes[2].Call({"FLUSHALL"});
  ASSERT_EQ(nodes[2].Call({"CLUSTER", "RESET", "HARD"}), "OK");
  for (const int i : {0, 1}) nodes[i].Call({"CLUSTER", "FORGET", id});
  ASSERT_EQ(nodes[0].Call({"CLUSTER", "ADDSLOTSRANGE", to_string(2 * kSlotsPerNode), "16383"}),
            "OK");
  ASSERT_TRUE(Eventually([&] {
    return nodes[1].Call({"CLUSTER", "INFO"}).find("slots_ok:16384") != std::string::npos;
  }));
  EXPECT_EQ(ErrorOf(blocks.WriteTo(*store)), "");
  EXPECT_EQ(blocks.ReadFrom(*store), 90);
  EXPECT_GT(nodes[2].Stat("errorstat_CLUSTERDOWN:count="), 0);
}

class FailoverTest : public ClusterTest {
 protected:
  // Gives the first node a replica, stops that node with `signal`, and promotes the replica.
  void FailOver(int signal) {
    const ValkeyServer& replica = StartNode(nodes);
    ASSERT_NO_FATAL_FAILURE(Meet());
    ASSERT_EQ(replica.Call({"CLUSTER", "REPLICATE", Id(nodes[0])}), "OK");
    ASSERT_TRUE(Eventually([&] { return replica.Call({"DBSIZE"}) == nodes[0].Call({"DBSIZE"}); }));
    nodes[0].Signal(signal);
    ASSERT_EQ(replica.Call({"CLUSTER", "FAILOVER", "TAKEOVER"}), "OK");
    for (size_t i = 1; i < nodes.size(); ++i) {
      ASSERT_TRUE(Eventually([&] {
        return nodes[i].Call({"GET", "b"}).find(to_string(nodes[0].port())) == std::string::npos;
      }));  // "b" is in slot 3300.
    }
  }
};

TEST_F(FailoverTest, TheFirstCallFindsADeadNodesSuccessor) {
  ASSERT_NO_FATAL_FAILURE(FailOver(SIGKILL));
  EXPECT_EQ(blocks.ReadFrom(*store), 90);
}

TEST_F(FailoverTest, CallsThatNeedOnlyAStalledNodeFindItsSuccessor) {
  Digest name{};
  while (SlotOf(SecretKey(name)) >= kSlotsPerNode) ++name[0];
  ASSERT_EQ(store->SwapSecret(name, "", "kept", Patiently()), true);
  ASSERT_NO_FATAL_FAILURE(FailOver(SIGSTOP));
  EXPECT_TRUE(Eventually(
      [&] { return store->GetSecret(name, std::chrono::steady_clock::now() + 200ms) == "kept"; }));
}

}  // namespace
}  // namespace kvkeep::remote
