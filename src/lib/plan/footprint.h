// The memory that sequences take on one card, by the allocator's own Layout. An immutable value.
#pragma once

#include <cstdint>
#include <utility>

#include "kvkeep/kv_format.h"
#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {

// Whether the model's heads can be shared out evenly. With fewer KV heads than cards, each is
// copied to several.
bool CanSplit(const ModelSpec& model, int32_t cards);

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
  int64_t state_bytes() const { return state_bytes_; }

  int64_t BytesPerToken() const;
  int64_t BytesPerTokenPastWindows() const;

  // What one user's tokens and state amount to, with no rounding to blocks.
  int64_t ContentBytes(int32_t context_tokens) const;

  // The blocks and state that one user holds while decoding.
  int64_t HeldBytes(int32_t context_tokens) const;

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

  Footprint(Layout layout, int64_t state_bytes, int32_t step_tokens)
      : layout_(std::move(layout)), state_bytes_(state_bytes), step_tokens_(step_tokens) {}

  Need NeedOf(Usage usage) const;

  Layout layout_;
  int64_t state_bytes_;
  int32_t step_tokens_;
};

}  // namespace kvkeep::plan
