#include "lib/store/prefaulter.h"

#include <sys/mman.h>

#include <algorithm>
#include <span>
#include <stop_token>
#include <system_error>

namespace kvkeep {
namespace {

// MADV_POPULATE_WRITE, which older headers lack. Linux before 5.14 refuses it, and pages then come
// when they are first written.
constexpr int kPopulateWrite = 23;

// Pages come and go as whole huge ones, so that none is split.
constexpr uintptr_t kStepBytes = uintptr_t{2} << 20;

std::byte* StepBefore(std::byte* address) {
  return address - reinterpret_cast<uintptr_t>(address) % kStepBytes;
}

std::byte* StepAfter(std::byte* address) { return StepBefore(address + kStepBytes - 1); }

}  // namespace

Prefaulter::Prefaulter(const PageArena& arena, const std::vector<int64_t>& bytes)
    : arena_(arena), spare_bytes_(std::ssize(arena.Slots(0))) {
  for (int32_t size_class = 0; size_class < std::ssize(bytes); ++size_class) {
    std::byte* const start = arena.Slots(size_class).data();
    runs_.push_back(
        {.used_end = start, .next = start, .end = StepBefore(start + bytes[size_class])});
  }
  Start();
}

void Prefaulter::Commit(BlockPlace place) {
  const std::span<std::byte> slot = arena_.Slot(place.size_class, place.slot);
  runs_[place.size_class].used_end = slot.data() + slot.size();
  spare_bytes_ -= std::ssize(slot);
  KeepUnusedWithin(spare_bytes_);
}

void Prefaulter::Finish() {
  KeepUnusedWithin(0);
  thread_ = {};
}

// The classes take turns, since a prefix needs blocks of each.
void Prefaulter::Start() {
  const auto is_due = [](const Run& run) { return run.next < run.end; };
  if (std::ranges::none_of(runs_, is_due)) return;
  const auto populate = [this, is_due](const std::stop_token& stop) {
    for (size_t turn = 0; !stop.stop_requested() && std::ranges::any_of(runs_, is_due); ++turn) {
      Run& run = runs_[turn % runs_.size()];
      if (!is_due(run)) continue;
      std::byte* const step_end = StepAfter(run.next + 1);
      if (madvise(run.next, step_end - run.next, kPopulateWrite) != 0) return;
      run.next = step_end;
    }
  };
  try {
    thread_ = std::jthread(populate);
  } catch (const std::system_error&) {
    // As at a limit on processes. Pages then come when they are first written.
    for (Run& run : runs_) run.end = std::min(run.end, StepBefore(run.next));
  }
}

void Prefaulter::KeepUnusedWithin(int64_t bytes) {
  int64_t excess = -bytes;
  for (const Run& run : runs_) excess += run.unused_bytes();
  for (Run& run : runs_) {
    const int64_t cut = std::min(excess, run.unused_bytes());
    if (cut <= 0) continue;
    std::byte* const end = std::max(StepBefore(run.end - cut), StepAfter(run.used_end));
    if (end == run.end) continue;
    thread_ = {};
    madvise(end, run.end - end, MADV_DONTNEED);
    excess -= run.end - end;
    run.end = end;
    Start();
  }
}

}  // namespace kvkeep
