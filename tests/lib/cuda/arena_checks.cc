#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "check.h"
#include "lib/cuda/arena.h"
#include "lib/cuda/kernels.h"
#include "lib/cuda/slot_map.h"

namespace kvkeep::cuda {
namespace {

using Slot = DeviceMemory::Slot;

constexpr int64_t kPage = 4096;

bool IsAll(std::span<const std::byte> bytes, int value) {
  return std::ranges::count(bytes, std::byte(value)) == std::ssize(bytes);
}

bool FillSlot(Arena& arena, Slot slot, int value) {
  return arena.Write(slot, [&](std::span<std::byte> page) {
    std::ranges::fill(page, std::byte(value));
    return true;
  });
}

// Reads them all in one swap.
void ExpectSlots(Arena& arena, const std::map<Slot, int>& expected) {
  std::vector<Slot> slots;
  slots.reserve(expected.size());
  for (const auto& [slot, value] : expected) slots.push_back(slot);
  auto next = expected.begin();
  const bool read = arena.Read(slots, [&](std::span<const std::byte> page) {
    Expect(page.size() == arena.At(next->first).size() && IsAll(page, next->second),
           "a slot to hold " + std::to_string(next->second));
    ++next;
    return true;
  });
  Expect(read && next == expected.end(), "every slot to be read");
}

Slot FirstUnused(const std::map<Slot, int>& used, int32_t size_class) {
  Slot slot{size_class, 0};
  while (used.contains(slot)) ++slot.index;
  return slot;
}

void BlockCopiesOfMixedSizesLeaveTheirNeighboursAlone() {
  constexpr int64_t kStride = 20'000;
  constexpr int64_t kCopies = 131;  // More than one launch takes.
  std::vector<std::byte> expected(2 * kCopies * kStride);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::ranges::generate(expected, [&] { return std::byte(random()); });
  const DeviceBytes memory = CopyToDevice(expected, nullptr);
  std::vector<BlockCopy> copies;
  for (int64_t i = 0; i < kCopies; ++i) {
    const int64_t from = i * kStride;
    const int64_t to = (2 * kCopies - 1 - i) * kStride;
    const int64_t bytes = 16 + i * 1552 % (kStride - 16);
    copies.push_back({i % 3 == 0 ? nullptr : memory.get() + from, memory.get() + to, bytes});
    std::copy_n(&expected[from], bytes, &expected[to]);
    if (i % 3 == 0) std::fill_n(&expected[to], bytes, std::byte{0});
  }
  Require(CopyBlocks(copies, nullptr));
  Expect(Download({memory.get(), expected.size()}, nullptr) == expected, "the same bytes");
}

void ExpectApart(const SlotMap& map, const std::map<Slot, int>& slots) {
  std::set<std::pair<int64_t, int64_t>> ranges = {{map.buffer_bytes(), 0}};
  for (const auto& [slot, unused] : slots) ranges.emplace(map.offset(slot), map.bytes(slot));
  int64_t end = 0;
  for (const auto& [offset, bytes] : ranges) {
    Expect(offset >= end && (bytes == 0 || offset % kPage == 0), "aligned slots that lie apart");
    end = offset + bytes;
  }
  Expect(ranges.size() == slots.size() + 1, "distinct slots");
}

void AnyMixOfSizesWithinTheBudgetFits() {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    std::vector<int64_t> sizes(1 + seed % 4);
    for (int64_t& size : sizes) size = kPage * (1 + random() % 11);
    int64_t room = kPage * (11 + random() % 60);
    SlotMap map(sizes, room);
    Expect(sizes.size() > 1 || map.buffer_bytes() == room, "no margin for one size");
    std::map<Slot, int> slots;
    for (int turn = 0; turn < 200; ++turn) {
      const auto size_class = static_cast<int32_t>(random() % sizes.size());
      while (room < sizes[size_class]) {
        const Slot gone = slots.extract(std::next(slots.begin(), random() % slots.size())).key();
        map.Remove(gone);
        room += sizes[gone.size_class];
      }
      room -= sizes[size_class];
      map.Add(slots.emplace(FirstUnused(slots, size_class), 0).first->first);
      ExpectApart(map, slots);
    }
  }
}

// Swaps, copies, clears and moves, with nothing but the arena's own events to order them.
void SlotsKeepTheirBytesThroughAnyHistory() {
  const std::vector<int64_t> sizes = {kPage, 5 * kPage, 2 * kPage};
  int64_t room = 24 * kPage;
  Gpu gpu(0);
  const std::unique_ptr<Arena> arena = Arena::Create(gpu, sizes, room);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::map<Slot, int> slots;
  const auto any = [&] { return std::next(slots.begin(), random() % slots.size()); };
  for (int turn = 1; turn <= 400; ++turn) {
    const Slot added = FirstUnused(slots, static_cast<int32_t>(random() % sizes.size()));
    while (room < sizes[added.size_class]) {
      const Slot gone = slots.extract(any()).key();
      arena->Clear(gone);
      arena->Discard(gone);
      room += sizes[gone.size_class];
    }
    room -= sizes[added.size_class];
    arena->Commit(added);
    slots[added] = 0;
    if (const auto from = any();
        from->first.size_class == added.size_class && from->first != added) {
      arena->Copy(from->first, added);
      slots[added] = from->second;
    }
    auto& [slot, value] = *any();
    arena->Clear(slot);
    value = turn % 4 == 0 ? 0 : 1 + turn % 255;
    if (value != 0) Expect(FillSlot(*arena, slot, value), "a swap in");
    if (turn % 7 == 0) ExpectSlots(*arena, slots);
  }
}

void AUsersStreamIsOrderedWithSwapsAndFollowsMoves() {
  Gpu gpu(0);
  const OwnedStream stream = gpu.MakeStream();
  const std::unique_ptr<Arena> arena = Arena::Create(gpu, {kPage, 2 * kPage}, 8 * kPage);
  const Slot spare{0, 0};
  const Slot lent{0, 1};
  arena->Commit(spare);
  arena->Commit(lent);
  FillSlot(*arena, lent, 7);
  std::byte* page = arena->At(lent).data();
  Arena::Loan loan(*arena, stream.get(), {page});
  const auto expect_then_set = [&](int expected, int value) {
    Require(loan.Use([&](std::span<std::byte* const> pages) {
      if (!pages.empty()) page = pages[0];
      Expect(IsAll(Download({page, kPage}, stream.get()), expected), "what was there before");
      return cudaMemsetAsync(page, value, kPage, stream.get());
    }));
  };
  expect_then_set(7, 8);

  std::byte* before = page;
  arena->Discard(spare);
  expect_then_set(8, 9);
  Expect(page != before && IsAll(Download({before, kPage}, stream.get()), 0),
         "a move that leaves nothing behind");
  expect_then_set(9, 10);
  Require(loan.Settle());
  ExpectSlots(*arena, {{lent, 10}});
}

void SwapsInFromManyThreadsAllArrive() {
  constexpr int32_t kThreads = 6;  // More than there are buffers.
  constexpr int32_t kEach = 8;
  Gpu gpu(0);
  const std::unique_ptr<Arena> arena = Arena::Create(gpu, {kPage}, kPage * kThreads * kEach);
  std::map<Slot, int> slots;
  for (int32_t i = 0; i < kThreads * kEach; ++i) {
    arena->Commit({0, i});
    slots[{0, i}] = i + 1;
  }
  {
    std::vector<std::jthread> threads(kThreads);
    for (int32_t thread = 0; thread < kThreads; ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (int32_t i = thread; i < kThreads * kEach; i += kThreads)
          FillSlot(*arena, {0, i}, i + 1);
      });
    }
    arena->Wipe();
  }
  ExpectSlots(*arena, slots);
}

void ARefusedSwapChangesNothingAndAWipeLeavesNothing() {
  Gpu gpu(0);
  const std::unique_ptr<Arena> arena = Arena::Create(gpu, {kPage}, 2 * kPage);
  const std::vector<Slot> slots = {{0, 0}, {0, 1}};
  for (const Slot slot : slots) {
    arena->Commit(slot);
    FillSlot(*arena, slot, 3);
  }
  std::vector<std::span<const std::byte>> buffers;
  const bool written = arena->Write(slots[0], [&](std::span<std::byte> page) {
    std::ranges::fill(page, std::byte{4});
    buffers.emplace_back(page);
    return false;
  });
  arena->Read(slots, [&](std::span<const std::byte> page) {
    buffers.push_back(page);
    return false;
  });
  Expect(!written && buffers.size() == 2 && IsAll(buffers[1], 3), "both to stop when told");
  arena->Wipe();
  Expect(IsAll(buffers[0], 0) && IsAll(buffers[1], 0), "zeros in pinned memory");
  ExpectSlots(*arena, {{slots[0], 3}, {slots[1], 3}});
}

void TooLargeABudgetIsNoFault() {
  Gpu gpu(0);
  Expect(Arena::Create(gpu, {kPage}, int64_t{1} << 50) == nullptr, "no arena");
  Expect(Arena::Create(gpu, {kPage}, kPage) != nullptr, "a small one to work");
}

}  // namespace

std::vector<Check> ArenaChecks() {
  return {
      {"block copies of mixed sizes leave their neighbours alone",
       BlockCopiesOfMixedSizesLeaveTheirNeighboursAlone},
      {"any mix of sizes within the budget fits", AnyMixOfSizesWithinTheBudgetFits},
      {"slots keep their bytes through any history", SlotsKeepTheirBytesThroughAnyHistory},
      {"a user's stream is ordered with swaps and follows moves",
       AUsersStreamIsOrderedWithSwapsAndFollowsMoves},
      {"swaps in from many threads all arrive", SwapsInFromManyThreadsAllArrive},
      {"a refused swap changes nothing, and a wipe leaves nothing",
       ARefusedSwapChangesNothingAndAWipeLeavesNothing},
      {"too large a budget is no fault", TooLargeABudgetIsNoFault},
  };
}

}  // namespace kvkeep::cuda
