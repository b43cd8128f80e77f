// How much KV a model needs, and how many users fit. Plain values and pure functions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/admission.h"
#include "kvkeep/kv_format.h"
#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/plan/footprint.h"
#include "lib/plan/hardware.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

inline constexpr int32_t kMaxUsers = 1'000'000'000;

// In bytes a second.
struct RestoreRates {
  int64_t ram = 10'000'000'000;     // Between host memory and each card, over PCIe.
  int64_t cipher = 10'000'000'000;  // Of decrypting and verifying, on all of an engine's threads.
  int64_t disk = 3'000'000'000;
};

struct PlanOptions {
  int32_t context_tokens = 0;  // Prompt and reply, for each user. 0 is the model's longest.
  int32_t users = 1;
  int32_t shared_prefix_tokens = 0;  // The part of the context that all users have in common.
  KvFormat format;
  int32_t block_tokens = kDefaultBlockTokens;
  int32_t step_tokens = 512;
  double watermark = AdmissionOptions().watermark;
  HardwareOptions hardware;
  // Over all replicas.
  int64_t ram_cache_bytes = 0;
  int64_t disk_cache_bytes = 0;
  RestoreRates rates;

  Usage usage() const { return {context_tokens, shared_prefix_tokens}; }
};

// The fewest cards of one kind for the options' users.
struct CardsNeeded {
  std::string gpu;  // Empty for a card that has only a size.
  int64_t card_bytes = 0;
  int32_t tensor_parallel_size = 0;  // 0 if no number of them will do.
  int64_t replicas = 0;

  int64_t cards() const { return tensor_parallel_size * replicas; }
};

// Over all replicas.
struct Capacity {
  int64_t max_users = 0;  // That run at once with no preemption.
  int64_t users_at_watermark = 0;
  int32_t longest_context = 0;  // For the options' users, whatever the model's own limit.
};

// The plan with one thing changed.
struct Alternative {
  std::string id;  // Such as "unpaged", "int8" or "ram_cache".
  std::string label;
  int64_t bytes_per_user = 0;  // What a further user adds, over the cards of a replica.
  // Absent if no memory was given.
  std::optional<int64_t> running_users;
  std::optional<int64_t> kept_users;  // Those, and idle ones who would come back to a hit.
  int64_t tier_bytes = 0;
  bool is_example = false;  // The options gave no such prefix or tier.
};

struct Plan {
  ModelSpec model;
  PlanOptions options;  // With the context filled in.
  Hardware hardware;

  // Of the whole model, with no copies and no rounding to blocks.
  int64_t bytes_per_token = 0;
  int64_t bytes_per_token_past_window = 0;
  int64_t bytes_per_user = 0;  // Fixed state included.
  int64_t state_bytes_per_user = 0;

  int64_t bytes_per_token_per_gpu = 0;
  // In whole blocks, as the allocator holds them, with no copies.
  int64_t allocated_bytes_per_user = 0;
  int64_t checkpoint_bytes = 0;  // 0 with no recurrent layer.
  int64_t total_bytes = 0;       // For the options' users, with their prefix once.

  std::optional<Capacity> capacity;  // Absent if no memory was given.
  // Of the hardware's card, or without one of each known card.
  std::vector<CardsNeeded> cards_needed;
  std::vector<Alternative> alternatives;
  std::vector<std::string> notes;

  // Whether memory was given, and holds fewer than the options' users.
  bool falls_short() const { return capacity && capacity->max_users < options.users; }
};

// As ParseKvFormat, and with the names that vLLM has for types of the same sizes, such as bf16.
std::optional<KvFormat> ParsePlannedFormat(std::string_view text);

Result<Plan> MakePlan(const ModelSpec& model, const PlanOptions& options);

// The plan's options, with `format`, on each of `cards`.
Result<Footprint> FootprintOf(const Plan& plan, KvFormat format, int32_t cards);

// Each KV type that the model's heads allow, and the plan's own pair of them.
std::vector<KvFormat> FormatsToCompare(const Plan& plan);

}  // namespace kvkeep::plan
