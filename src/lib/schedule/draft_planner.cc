#include "lib/schedule/draft_planner.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

// However cheap a row is, a step whose shape has changed costs more than the last one did.
constexpr double kLeastChance = 0.3;

constexpr double kLeastRowCost = 0.02;
constexpr double kMostRowCost = 0.8;  // Sure drafts still run, and so show when rows get cheaper.
constexpr double kRowCostRate = 0.3;
constexpr double kMostLogError = 0.5;  // A step that was disturbed teaches little.

// Of one reply's draft so far.
struct Prospect {
  double expected_tokens = 1;
  double chance = 0;  // That a further token would be accepted.
};

}  // namespace

void DraftPlanner::Share(std::span<Offer> offers, int32_t rows, int32_t spare_rows) const {
  std::vector<Prospect> prospects;
  prospects.reserve(offers.size());
  for (const Offer& offer : offers) prospects.push_back({.chance = offer.drafter->Chance(0)});
  double expected_tokens = rows;
  for (int32_t added = 0; added < spare_rows; ++added) {
    // The row slows every reply by this share. It must speed its own by more than those add up to,
    // and raise the step's tokens by more than that share.
    double best_gain = row_cost_ / CostOf(rows + added);
    size_t best = offers.size();
    for (size_t i = 0; i < offers.size(); ++i) {
      const auto [own_tokens, chance] = prospects[i];
      if (offers[i].tokens >= offers[i].most_tokens || chance < kLeastChance) continue;
      const double gain = chance / std::max(rows * own_tokens, expected_tokens);
      if (gain <= best_gain) continue;
      best_gain = gain;
      best = i;
    }
    if (best == offers.size()) return;
    Prospect& prospect = prospects[best];
    expected_tokens += prospect.chance;
    prospect.expected_tokens += prospect.chance;
    prospect.chance *= offers[best].drafter->Chance(++offers[best].tokens);
  }
}

// Two steps in a row have nearly the same contexts, so their times differ by their drafts alone.
// This is a step of gradient descent on the error in the logarithm of their ratio.
void DraftPlanner::ObserveStep(int32_t rows, int32_t draft_rows, Seconds time) {
  const Step last = std::exchange(last_step_, {rows, draft_rows, time});
  if (rows == 0 || rows != last.rows || std::min(time, last.time) <= Seconds(0)) return;
  const double before = CostOf(rows + last.draft_rows);
  const double after = CostOf(rows + draft_rows);
  const double error =
      std::clamp(std::log(time / last.time * before / after), -kMostLogError, kMostLogError);
  row_cost_ *= std::exp(kRowCostRate * error * (1 / before - 1 / after));
  row_cost_ = std::clamp(row_cost_, kLeastRowCost, kMostRowCost);
}

}  // namespace kvkeep
