#include "lib/store/fetch_slots.h"

#include <gtest/gtest.h>

#include <thread>

namespace kvkeep {
namespace {

TEST(FetchSlots, AReaderWaitsUntilASlotIsLetGoOrItsDeadline) {
  const Deadline past = std::chrono::steady_clock::now();
  FetchSlots slots(2);
  FetchSlots::Slot first = slots.Acquire(past);
  const FetchSlots::Slot second = slots.Acquire(past);
  EXPECT_TRUE(first && second);
  EXPECT_FALSE(slots.Acquire(past));

  const std::jthread waiter([&] { EXPECT_TRUE(slots.Acquire(past + std::chrono::minutes(1))); });
  first.reset();
}

}  // namespace
}  // namespace kvkeep
