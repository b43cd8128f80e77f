#include "lib/schedule/draft_planner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

// However cheap a row seems, less likely tokens gain too little to be worth a wrong estimate.
constexpr double kLeastChance = 0.3;

constexpr double kFirstRowCost = 0.2;
constexpr double kLeastRowCost = 0.02;
constexpr double kMostRowCost = 0.8;  // Sure drafts still run, and so show when rows get cheaper.
constexpr double kRowCostRate = 0.3;
constexpr double kMostLogError = 0.5;  // A step that was disturbed teaches little.

// Of one reply's draft so far.
struct Prospect {
  double expected_tokens = 1;
  double chance = 0;  // That a further token would be accepted.
};

// As a multiple of a step with one row.
double StepCost(double row_cost, int32_t rows) { return 1 + row_cost * (rows - 1); }

size_t BatchClassOf(int32_t rows) { return std::bit_width(static_cast<uint32_t>(rows)); }

}  // namespace

DraftPlanner::DraftPlanner() { row_costs_.fill(kFirstRowCost); }

double DraftPlanner::RowCost(int32_t rows) const { return row_costs_[BatchClassOf(rows)]; }

void DraftPlanner::Share(std::span<Offer> offers, int32_t rows, int32_t spare_rows) const {
  std::vector<Prospect> prospects;
  prospects.reserve(offers.size());
  for (const Offer& offer : offers) prospects.push_back({.chance = offer.drafter->Chance(0)});
  double expected_tokens = rows;
  for (int32_t added = 0; added < spare_rows; ++added) {
    // The row slows every reply by this share. It must speed its own by more than those add up to,
    // and raise the step's tokens by more than that share.
    double best_gain = RowCost(rows) / StepCost(RowCost(rows), rows + added);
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
  double& row_cost = row_costs_[BatchClassOf(rows)];
  const double before = StepCost(row_cost, rows + last.draft_rows);
  const double after = StepCost(row_cost, rows + draft_rows);
  const double error =
      std::clamp(std::log(time / last.time * before / after), -kMostLogError, kMostLogError);
  row_cost *= std::exp(kRowCostRate * error * (1 / before - 1 / after));
  row_cost = std::clamp(row_cost, kLeastRowCost, kMostRowCost);
}

}  // namespace kvkeep
