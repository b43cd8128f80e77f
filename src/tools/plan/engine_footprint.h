// The memory that sequences take on one card of another engine, whose blocks and scales are not
// kvkeep's. Plain values and pure functions.
#pragma once

#include <cstdint>

#include "kvkeep/kv_format.h"
#include "lib/plan/footprint.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

struct KvRules {
  KvType type = KvType::kF16;
  int32_t scale_bytes = 0;  // Beside each head's key, and each head's value.
  bool is_fp32 = false;     // In place of kF16.
  int32_t block_tokens = 1;
  int32_t in_flight_tokens = 0;  // For which a window needs room beyond its size.
  // A layer that does not free what it no longer sees holds the whole context.
  bool frees_sliding = false;
  bool frees_chunked = false;
  bool pads_layers = false;  // To groups of one size, as vLLM does for layers of several kinds.
};

struct EngineFootprint {
  int64_t token_bytes = 0;  // 0 if no layer attends.
  int64_t user_bytes = 0;
  // Any number of users need `once_bytes + users * each_bytes`.
  int64_t once_bytes = 0;
  int64_t each_bytes = 0;

  int64_t BytesFor(int64_t users) const;  // It saturates, far above any real memory.
  int64_t UsersThatFit(int64_t bytes) const;
};

EngineFootprint CountEngineKv(const ModelSpec& model, int32_t cards, Usage usage,
                              const KvRules& rules);

int64_t DivideUp(int64_t count, int64_t divisor);
int64_t RoundUpTo(int64_t count, int64_t unit);

}  // namespace kvkeep::plan
