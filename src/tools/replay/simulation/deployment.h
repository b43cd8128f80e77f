// The servers that a trace is simulated on. Plain values.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/plan/model_spec.h"
#include "lib/plan/plan.h"
#include "tools/replay/simulation/cost_model.h"

namespace kvkeep::sim {

// The router keeps a bit for each.
inline constexpr int32_t kMaxReplicas = 64;

struct Bandwidths {
  int64_t ram_bytes_per_second = 10'000'000'000;  // For each card.
  int64_t disk_bytes_per_second = 3'000'000'000;
  int64_t shared_bytes_per_second = 3'000'000'000;  // For each replica.
};

struct DeploymentOptions {
  // Of these, the hardware, the format, the tiers and the sizes of a block and a step count. With
  // cards, `kv_cache_bytes` takes the place of the memory that they would have for KV.
  plan::PlanOptions sizing;
  std::optional<std::array<Speed, 2>> speeds;  // In place of the card's.
  int32_t replicas = 0;                        // 0 is as many as the cards make.
  int32_t max_num_seqs = 64;
  int64_t shared_cache_bytes = 0;
  Bandwidths bandwidths;
  double rate_scale = 1;  // Requests come this many times as fast as in the trace.
};

// One replica's memory for KV, all of whose cards hold the same blocks.
struct Pool {
  Layout layout;  // Of one card's share.
  int64_t card_bytes = 0;
  int32_t cards = 1;
  int32_t max_context = 0;
  int32_t step_tokens = 0;
};

// One block of each group, the state's too: the least that a sequence takes.
inline int64_t RowAndStateBytes(const Layout& layout) {
  return layout.RowBytes() + layout.StateBytes();
}

// Sizes are for one replica, apart from the shared tier's.
struct Deployment {
  Layout layout;  // With no copies, as tiers keep it.
  // RowAndStateBytes in the pool, over all cards. More than the layout's if cards hold copies.
  int64_t pool_row_bytes = 0;
  int32_t max_context = 0;
  int32_t step_tokens = 0;
  int32_t max_num_seqs = 0;
  int32_t replicas = 1;
  int32_t cards = 1;
  int64_t pool_bytes = 0;
  int64_t ram_bytes = 0;
  int64_t disk_bytes = 0;
  int64_t shared_bytes = 0;
  Bandwidths bandwidths;
  CostModel cost;
  bool cost_is_measured = false;
  double rate_scale = 1;
};

// Errors name the program's flags. A pool needs no speed.
Result<Pool> MakePool(const plan::ModelSpec& model, const plan::PlanOptions& sizing);
Result<Deployment> MakeDeployment(const plan::ModelSpec& model, const DeploymentOptions& options);

}  // namespace kvkeep::sim
