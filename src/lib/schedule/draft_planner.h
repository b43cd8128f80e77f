// Decides how many draft tokens each reply gets in a step that only decodes. Not thread-safe.
//
// A draft token is a row of the step. It gets one if the tokens that it is expected to add outweigh
// the time that it adds, both for the step's total rate and for the replies that wait for it. As a
// batch grows a row costs as much as any other token, so only near certain drafts are left.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "lib/base/instant.h"
#include "lib/schedule/ngram_drafter.h"

namespace kvkeep {

class DraftPlanner {
 public:
  struct Offer {
    const NgramDrafter* drafter = nullptr;
    int32_t most_tokens = 0;
    int32_t tokens = 0;  // The result.
  };

  DraftPlanner();

  // The step has `rows` without drafts, one of which is each offer's, and room for `spare_rows`.
  void Share(std::span<Offer> offers, int32_t rows, int32_t spare_rows) const;

  // Of every step, in order. `rows` is as above, or 0 if the step did more than decode.
  void ObserveStep(int32_t rows, int32_t draft_rows, Seconds time);

  // What a row adds to a step of about `rows`, as a share of a step with one row. It is learnt,
  // since it is small where memory bounds a step, and large with few cores, few bits a weight or
  // many experts.
  double RowCost(int32_t rows) const;

 private:
  struct Step {
    int32_t rows = 0;
    int32_t draft_rows = 0;
    Seconds time{0};
  };

  std::array<double, 32> row_costs_;  // [bit width of the rows without drafts]
  Step last_step_;
};

}  // namespace kvkeep
