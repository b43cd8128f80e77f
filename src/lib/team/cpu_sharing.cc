#include "lib/team/cpu_sharing.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <ctime>

namespace kvkeep::kernels {
namespace {

constexpr int32_t kNoCpu = -1;  // Also what sched_getcpu gives where it fails.

// Shorter stalls are interrupts, which every CPU has.
constexpr nanoseconds kMinStall = std::chrono::microseconds(250);
// About one time slice, so that one stall alone is forgiven.
constexpr nanoseconds kMaxDebt = std::chrono::milliseconds(4);
// Each try of a CPU that stays contended costs a stall, and so a fortieth of the team's time.
constexpr int64_t kRestPerStall = 40;
constexpr nanoseconds kMaxRest = std::chrono::milliseconds(400);
constexpr int32_t kMaxWorth = 8;

// Linux holds a thread to the mask that it last asked for, even if its cpuset later grows. So if
// only the cpuset made `allowed` what it was, this asks for every CPU.
void RestoreAffinity(const cpu_set_t& allowed) {
  cpu_set_t mask;
  std::memset(&mask, 0xFF, sizeof mask);
  if (sched_setaffinity(0, sizeof mask, &mask) == 0 &&
      sched_getaffinity(0, sizeof mask, &mask) == 0 && CPU_EQUAL(&mask, &allowed)) {
    return;
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

Placement::Placement(int32_t threads) : cpus_(threads) {
  for (int32_t index = 0; index < threads; ++index) NoteAsleep(index);
}

void Placement::Note(int32_t index) {
  const int32_t cpu = sched_getcpu();
  if (cpus_[index].load(std::memory_order_relaxed) == cpu) return;
  cpus_[index].store(cpu, std::memory_order_relaxed);
}

void Placement::NoteAsleep(int32_t index) { cpus_[index].store(kNoCpu, std::memory_order_relaxed); }

bool Placement::IsOnLeadersCpu() const { return MeetsAnyOf(1, /*index=*/1); }

bool Placement::SharesCpu(int32_t index) const {
  return MeetsAnyOf(static_cast<int32_t>(cpus_.size()), index);
}

bool Placement::MeetsAnyOf(int32_t threads, int32_t index) const {
  const int32_t cpu = sched_getcpu();
  for (int32_t other = 0; other < threads && cpu != kNoCpu; ++other) {
    if (other != index && cpus_[other].load(std::memory_order_relaxed) == cpu) return true;
  }
  return false;
}

// To the scheduler, two threads on one CPU and a stranger on another are as good as any other way.
bool Placement::MoveApart(int32_t index) {
  if (MeetsAnyOf(index, index)) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return false;
    cpu_set_t unused = allowed;
    for (const std::atomic<int32_t>& noted : cpus_) {
      if (const int32_t cpu = noted.load(std::memory_order_relaxed); cpu != kNoCpu) {
        CPU_CLR(cpu, &unused);
      }
    }
    NoteAsleep(index);  // It may wait a while for its new CPU.
    if (CPU_COUNT(&unused) == 0 || sched_setaffinity(0, sizeof unused, &unused) != 0) return false;
    RestoreAffinity(allowed);
  }
  Note(index);
  return true;
}

StallBudget::StallBudget(int32_t threads) : worth_(std::min(threads, kMaxWorth)) {}

nanoseconds StallBudget::Charge(nanoseconds ran, nanoseconds stalled) {
  if (stalled < kMinStall) stalled = {};
  debt_ = std::max(debt_ + stalled - ran / worth_, nanoseconds(0));
  if (debt_ <= kMaxDebt) return {};
  debt_ = kMaxDebt;
  return std::min(stalled * kRestPerStall, kMaxRest);
}

nanoseconds ThreadCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
}

}  // namespace kvkeep::kernels
