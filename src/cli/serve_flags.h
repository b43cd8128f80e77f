// The flags of `kvkeep serve`, and the checks on them that need no engine.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/admission_flags.h"
#include "cli/chat_flags.h"
#include "cli/command.h"
#include "cli/kv_choice.h"
#include "cli/listen_flags.h"
#include "cli/tier_flags.h"
#include "kvkeep/engine.h"
#include "lib/attention/numerics.h"

namespace kvkeep {

struct ServeFlags {
  std::string model;
  std::string served_model_name;
  ChatFlags chat;
  ListenFlags listen;
  TierFlags tiers;
  AdmissionFlags admission;
  std::optional<int64_t> response_cache_bytes;
  std::chrono::milliseconds response_cache_ttl = std::chrono::minutes(5);
  std::optional<int64_t> stored_responses_bytes;
  std::string warm_file;
  std::string request_log;
  std::string kv_events_config;
  std::chrono::milliseconds max_step_time = std::chrono::minutes(5);
  std::optional<int64_t> kv_cache_bytes;
  std::string eviction_policy = "default";
  KvChoice kv;
  int32_t max_model_len = 0;
  int32_t block_tokens = kDefaultBlockTokens;
  int32_t threads = 0;
  std::vector<std::string_view> instruction_sets = kernels::TargetNames();
  std::string instruction_set{kernels::TargetName()};
  EngineOptions engine;
};

std::vector<Argument> ServeArguments(ServeFlags& flags);

// All that can be checked without the model.
Status CheckFlags(const ServeFlags& flags);

// Of the RAM and response caches.
int64_t OtherCacheBytes(const ServeFlags& flags);

// Whether the caches that were asked for fit beside the weights.
Status CheckMemory(const ServeFlags& flags, int64_t weight_bytes);

}  // namespace kvkeep
