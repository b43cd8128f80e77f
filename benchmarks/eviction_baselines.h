// Published eviction policies, written from their papers' descriptions, for blocks of one size that
// know nothing of one another.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

namespace kvkeep {

// Blocks are dense ids. It must have room for ten at least.
class BaselineCache {
 public:
  virtual ~BaselineCache() = default;

  virtual bool Has(uint32_t block) const = 0;
  // A block that is absent comes in, in place of another if the cache is full.
  virtual void Access(uint32_t block) = 0;
  // The latest prompt that has `block` has `next` after it.
  virtual void Link(uint32_t /*block*/, uint32_t /*next*/) {}
};

struct Baseline {
  using Make = std::function<std::unique_ptr<BaselineCache>(int64_t capacity, size_t num_blocks)>;

  std::string_view name;
  std::vector<Make> variants;  // With each setting that is worth a try.
};

std::vector<Baseline> Baselines();

// Aborts unless each keeps within its capacity, and has a property that its paper claims.
void CheckBaselines();

}  // namespace kvkeep
