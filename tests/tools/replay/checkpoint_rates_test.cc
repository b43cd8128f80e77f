#include "tools/replay/checkpoint_rates.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

constexpr int32_t kTraceBlockTokens = 32;
constexpr int64_t kCheckpointBytes = 1 << 20;  // As much as 128 of the trace's blocks.

// Its blocks are half as long as the trace's.
sim::Pool HybridPool(int64_t bytes, bool attends = true) {
  const std::vector<LayerShape> layers(attends ? 1 : 0,
                                       {.kv_heads = 1, .key_dim = 64, .value_dim = 64});
  return {.layout = Layout::Create(layers, kTraceBlockTokens / 2, {kCheckpointBytes}).value(),
          .card_bytes = bytes,
          .max_context = 4096,
          .step_tokens = 512};
}

// Each prompt's last block lacks a token, and so is longer than a block of the pool.
Trace TraceOfPrompts(const std::vector<std::vector<TraceBlock>>& prompts) {
  Trace trace{.block_tokens = kTraceBlockTokens, .num_blocks = 100};
  for (const std::vector<TraceBlock>& blocks : prompts) {
    trace.requests.push_back(
        {.input_tokens = static_cast<int32_t>(blocks.size()) * kTraceBlockTokens - 1,
         .output_tokens = 50,
         .blocks = blocks});
  }
  return trace;
}

// In the trace's blocks: with the server's checkpoints, one at every block, and one at each end.
std::vector<int64_t> BlocksHit(const Trace& trace, const sim::Pool& pool) {
  const CheckpointRates rates =
      ReplayCheckpoints(trace, pool, std::array{ReplayPolicy::kLru}).value();
  std::vector<int64_t> blocks;
  for (const CheckpointRate& rate : rates.results) {
    EXPECT_EQ(rate.hit_tokens % kTraceBlockTokens, 0);
    blocks.push_back(rate.hit_tokens / kTraceBlockTokens);
  }
  return blocks;
}

TEST(CheckpointRates, EveryRuleHitsTheFullBlocksOfTheTurnBefore) {
  const Trace chat = TraceOfPrompts({{0, 1, 90}, {0, 1, 2, 3, 91}, {0, 1, 2, 3, 4, 92}});
  for (const bool attends : {true, false}) {
    EXPECT_THAT(BlocksHit(chat, HybridPool(64 * kCheckpointBytes, attends)),
                testing::ElementsAre(6, 6, 6));
  }
}

TEST(CheckpointRates, WherePromptsPartIsLearntFromTheSecond) {
  const Trace questions = TraceOfPrompts({{0, 1, 2, 90}, {0, 1, 3, 91}, {0, 1, 4, 92}});
  for (const bool attends : {true, false}) {
    EXPECT_THAT(BlocksHit(questions, HybridPool(64 * kCheckpointBytes, attends)),
                testing::ElementsAre(2, 4, 0));
  }
}

TEST(CheckpointRates, OneAtEveryBlockCrowdsOutOtherChats) {
  const Trace chats = TraceOfPrompts({{0, 1, 2, 3, 90}, {4, 5, 6, 7, 91}, {0, 1, 2, 3, 92}});
  EXPECT_THAT(BlocksHit(chats, HybridPool(4 * kCheckpointBytes)), testing::ElementsAre(4, 0, 4));
  // Room for the second chat's four, but not if each of the pool's blocks had one.
  EXPECT_THAT(BlocksHit(chats, HybridPool(10 * kCheckpointBytes)), testing::ElementsAre(4, 4, 4));
}

TEST(CheckpointRates, ARequestLogsRepliesAreComputedToo) {
  Trace log = TraceOfPrompts({{0, 1, 2}, {0, 1, 2, 3}});
  log.from_request_log = true;
  log.requests[0].input_tokens = 50;
  EXPECT_THAT(BlocksHit(log, HybridPool(64 * kCheckpointBytes)), testing::ElementsAre(3, 3, 3));
}

TEST(CheckpointRates, WhatCannotBePlayedIsCountedOrNamed) {
  Trace trace = TraceOfPrompts({{0, 90}, {0, 1, 2, 3, 91}});
  const auto replay = [&](int64_t bytes, ReplayPolicy policy) {
    return ReplayCheckpoints(trace, HybridPool(bytes), std::array{policy});
  };
  EXPECT_EQ(replay(kCheckpointBytes + 3 * kBlockAlignmentBytes, ReplayPolicy::kDefault)->too_long,
            1);
  EXPECT_EQ(replay(1, ReplayPolicy::kDefault)->too_long, 2);
  EXPECT_THAT(replay(1 << 30, ReplayPolicy::kOptimal).error().message,
              testing::HasSubstr("optimal"));
  trace.block_tokens = 24;
  EXPECT_THAT(replay(1 << 30, ReplayPolicy::kLru).error().message,
              testing::HasSubstr("must divide"));
}

}  // namespace
}  // namespace kvkeep
