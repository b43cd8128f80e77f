// The memory that sequences take on one card, by the allocator's own Layout. An immutable value.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kvkeep/kv_format.h"
#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

// What cards in tensor parallel share out: the query heads, or else the channels of the state,
// which are taken to fall into as many parts as a host has cards.
int32_t PartsToSplit(const ModelSpec& model);

// Whether the model's heads can be shared out evenly. With fewer KV heads than cards, each is
// copied to several.
bool CanSplit(const ModelSpec& model, int32_t cards);

// One sequence's state on one card, for Layout::Create. Cards divide a recurrent layer's by its
// heads, and each holds all of a compressor's.
std::vector<int64_t> StateOnCard(const ModelSpec& model, int32_t cards);

struct FootprintOptions {
  KvFormat format;
  int32_t block_tokens = kDefaultBlockTokens;
  int32_t step_tokens = 512;
  int32_t cards = 1;  // In tensor parallel. CanSplit must allow it.
};

// Each user has `context_tokens`, and the first `shared_tokens` are the same for all.
struct Usage {
  int32_t context_tokens = 0;
  int32_t shared_tokens = 0;
};

class Footprint {
 public:
  static Result<Footprint> Create(const ModelSpec& model, const FootprintOptions& options);

  const Layout& layout() const { return layout_; }

  int64_t BytesPerToken() const;
  int64_t BytesPerTokenPastWindows() const;

  // What one user's tokens and state amount to, with no rounding to blocks. At 0, the state alone.
  int64_t ContentBytes(int32_t context_tokens) const;

  // The blocks and state that one user holds while decoding.
  int64_t HeldBytes(int32_t context_tokens) const;

  // The checkpoints that a user's prompt leaves, beside the state that it ends with. In the pool
  // they give way, but a tier takes them all. 0 with no recurrent layer.
  int64_t PromptCheckpointBytes(Usage usage) const;

  // What a further user takes of a tier.
  int64_t TierBytes(Usage usage) const {
    return NeedOf(usage).each_bytes + PromptCheckpointBytes(usage);
  }

  // What `users` need at once. It saturates.
  int64_t BytesFor(int64_t users, Usage usage) const;

  int64_t UsersThatFit(int64_t budget_bytes, Usage usage) const;

  // Up to kMaxContextTokens.
  int32_t LongestContext(int64_t budget_bytes, int64_t users, int32_t shared_tokens) const;

 private:
  // What any number of users need: `once_bytes + users * each_bytes`.
  struct Need {
    int64_t once_bytes = 0;
    int64_t each_bytes = 0;
  };

  Footprint(Layout layout, int32_t step_tokens, bool takes_checkpoints)
      : layout_(std::move(layout)),
        step_tokens_(step_tokens),
        takes_checkpoints_(takes_checkpoints) {}

  Need NeedOf(Usage usage) const;

  Layout layout_;
  int32_t step_tokens_;
  bool takes_checkpoints_;
};

}  // namespace kvkeep::plan
