#include "lib/cuda/slot_map.h"

#include <algorithm>
#include <numeric>

#include "lib/base/check.h"

namespace kvkeep::cuda {
namespace {

constexpr int64_t kNowhere = -1;

}  // namespace

// When neither side of a run can give way, each gap is less than a slot of the run that faces it,
// so less than one slot of each size, and one more of this run's, is free. Hence the margin.
SlotMap::SlotMap(const std::vector<int64_t>& slot_bytes, int64_t budget_bytes)
    : buffer_bytes_(budget_bytes) {
  if (slot_bytes.size() > 1) buffer_bytes_ += std::reduce(slot_bytes.begin(), slot_bytes.end());
  // Runs start far apart, at offsets as well aligned as the sizes are.
  const int64_t unit =
      std::accumulate(slot_bytes.begin(), slot_bytes.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  const int64_t spacing = buffer_bytes_ / std::max<int64_t>(std::ssize(slot_bytes) - 1, 1) / unit;
  for (const int64_t bytes : slot_bytes) {
    runs_.push_back({.slot_bytes = bytes, .begin = std::ssize(runs_) * spacing * unit});
  }
}

int64_t SlotMap::offset(Slot slot) const {
  const std::vector<int64_t>& offsets = runs_[slot.size_class].offsets;
  KVKEEP_CHECK(slot.index < std::ssize(offsets) && offsets[slot.index] != kNowhere);
  return offsets[slot.index];
}

std::vector<SlotMap::Move> SlotMap::Add(Slot slot) {
  Run& run = runs_[slot.size_class];
  run.offsets.resize(std::max<size_t>(run.offsets.size(), slot.index + 1), kNowhere);
  KVKEEP_CHECK(run.offsets[slot.index] == kNowhere);
  std::vector<Move> moves;
  const bool above = Gap(slot.size_class, Side::kBelow) < run.slot_bytes &&
                     MakeRoom(slot.size_class, Side::kAbove, moves);
  KVKEEP_CHECK(above || MakeRoom(slot.size_class, Side::kBelow, moves));
  run.Push(above ? Side::kAbove : Side::kBelow, slot.index);
  return moves;
}

std::vector<SlotMap::Move> SlotMap::Remove(Slot slot) {
  Run& run = runs_[slot.size_class];
  const int64_t hole = offset(slot);
  run.offsets[slot.index] = kNowhere;
  // The last run can give only what is below it, and the first only what is above.
  const int32_t outer = run.Pop(slot.size_class == 0 ? Side::kAbove : Side::kBelow);
  if (outer == slot.index) return {};
  const Move move{run.offsets[outer], hole, run.slot_bytes};
  run.slots[(hole - run.begin) / run.slot_bytes] = outer;
  run.offsets[outer] = hole;
  return {move};
}

int64_t SlotMap::Gap(int32_t run, Side side) const {
  if (side == Side::kBelow) return runs_[run].begin - (run == 0 ? 0 : runs_[run - 1].end());
  return (run + 1 == std::ssize(runs_) ? buffer_bytes_ : runs_[run + 1].begin) - runs_[run].end();
}

bool SlotMap::MakeRoom(int32_t run, Side side, std::vector<Move>& moves) {
  const auto step = static_cast<int32_t>(side);
  while (Gap(run, side) < runs_[run].slot_bytes) {
    const int32_t next = run + step;
    if (next < 0 || next == std::ssize(runs_) || !MakeRoom(next, side, moves)) return false;
    Run& neighbour = runs_[next];
    if (neighbour.slots.empty()) {
      neighbour.begin += step * neighbour.slot_bytes;
      continue;
    }
    const int32_t moved = neighbour.Pop(static_cast<Side>(-step));
    const int64_t from = neighbour.offsets[moved];
    neighbour.Push(side, moved);
    moves.push_back({from, neighbour.offsets[moved], neighbour.slot_bytes});
  }
  return true;
}

void SlotMap::Run::Push(Side side, int32_t slot) {
  if (side == Side::kBelow) begin -= slot_bytes;
  offsets[slot] = side == Side::kBelow ? begin : end();
  slots.insert(side == Side::kBelow ? slots.begin() : slots.end(), slot);
}

int32_t SlotMap::Run::Pop(Side side) {
  const auto outer = side == Side::kBelow ? slots.begin() : slots.end() - 1;
  const int32_t slot = *outer;
  slots.erase(outer);
  if (side == Side::kBelow) begin += slot_bytes;
  return slot;
}

}  // namespace kvkeep::cuda
