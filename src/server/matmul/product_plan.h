// How a product is divided among threads, and how its scratch is laid out. Private to this folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "server/matmul/product.h"

namespace kvkeep::kernels {

// Tokens are encoded, and then multiplied, in batches of up to this many.
inline constexpr int64_t kBatchTokens = 528;
// A multiple of every instruction set's tile height. Threads divide a batch only at its multiples.
inline constexpr int64_t kGroupTokens = 12;

struct ProductScratch {
  std::byte* shared_inputs;  // For kBatchTokens.
  std::byte* own_inputs;     // For kGroupTokens.
  std::byte* workspace;      // 16 bits for each weight of a strip.
};

ProductScratch CarveProductScratch(std::span<std::byte> scratch, int64_t columns, int32_t thread);

// Panels [first_panel, end_panel) times tokens [first_token, end_token) of a batch.
struct ProductTask {
  int64_t first_panel;
  int64_t end_panel;
  int64_t first_token;
  int64_t end_token;
};

class ProductPlan {
 public:
  // Tasks hold whole strips of `strip_panels`, and about `task_strips` or more of them.
  // Neighbouring tasks have the same tokens.
  ProductPlan(const WeightShape& shape, int64_t strip_panels, int64_t tokens, int32_t threads,
              int64_t task_strips = 1);

  int64_t tasks() const { return panel_parts_ * token_parts_; }
  ProductTask Task(int64_t index) const;

  // The two panels that stand for the strip of two that starts at `panel`. Two neighbouring strips
  // have one from each quarter of a thread's share of the matrix. The second may be past the last.
  std::pair<int64_t, int64_t> FarPair(int64_t panel) const;

 private:
  int64_t panels_;
  int64_t strip_panels_;
  int64_t strips_;
  int64_t tokens_;
  int64_t threads_;
  int64_t panel_parts_;
  int64_t token_parts_;
};

}  // namespace kvkeep::kernels
