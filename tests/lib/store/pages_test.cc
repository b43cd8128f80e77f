#include "lib/store/pages.h"

#include <gmock/gmock.h>
#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <thread>
#include <vector>

#include "support/resident.h"

namespace kvkeep {
namespace {

constexpr int64_t kSlotBytes = int64_t{128} * 1024;

TEST(Pages, DiscardReturnsOneSlotToTheSystem) {
  Pages pages(PageArena::Create({kSlotBytes, 2 * kSlotBytes}, 4 * kSlotBytes).value());
  std::ranges::fill(pages.At({0, 0}), std::byte{7});
  pages.Copy({0, 0}, {0, 1});
  EXPECT_EQ(ResidentBytes(pages.At({0, 0})), kSlotBytes);

  pages.Discard({0, 0});
  EXPECT_EQ(ResidentBytes(pages.At({0, 0})), 0);
  EXPECT_EQ(std::ranges::count(pages.At({0, 1}), std::byte{7}), kSlotBytes);
}

TEST(Pages, OnlyTheBlockThatIsHandedOutStaysUncleared) {
  const std::vector<int64_t> sizes = {kSlotBytes, 2 * kSlotBytes};
  Pages pages(PageArena::Create(sizes, 3 * kSlotBytes).value());
  BlockPool pool(sizes, 3 * kSlotBytes, pages);
  for (const int32_t size_class : {0, 1}) {
    BlockLease lease = pool.Allocate(size_class);
    std::ranges::fill(pages.At(pool.place(lease.id())), std::byte{7});
    pool.Publish(lease, Hasher().Add("class", size_class).Finish(), {});
  }
  const auto old_bytes = [&](BlockPlace place) {
    return std::ranges::count(pages.At(place), std::byte{7});
  };

  BlockLease large = pages.AllocateUncleared(pool, 1);  // Evicts both, the older first.
  EXPECT_EQ(old_bytes({0, 0}), 0);
  EXPECT_EQ(old_bytes({1, 0}), 2 * kSlotBytes);
  large.Reset();
  EXPECT_EQ(old_bytes({1, 0}), 0);
}

TEST(Pages, PrefaultedPagesYieldTheBudgetToAnotherClassAndNoByteIsLost) {
  if (!CanPrefault()) GTEST_SKIP() << "it needs Linux 5.14";
  constexpr int64_t kLarge = int64_t{2} << 20;
  constexpr int32_t kSlots = 8;
  Pages pages(PageArena::Create({kLarge, kLarge}, kSlots * kLarge).value());
  const auto slots = [&](int32_t size_class, int32_t count) {
    return std::span(pages.At({size_class, 0}).data(), count * kLarge);
  };
  BlockPool pool({kLarge, kLarge}, kSlots * kLarge, pages);
  pages.Prefault({kSlots * kLarge, 0});
  BlockLease used = pool.Allocate(0);
  pages.At({0, 0}).back() = std::byte{7};
  ASSERT_TRUE(BecomesResident(slots(0, kSlots - 1)));
  // Where mappings are not aligned, two of them may share a huge page.
  EXPECT_EQ(ResidentBytes(slots(1, kSlots - 1).subspan(kLarge)), 0);

  std::vector<BlockLease> others;
  for (int32_t count = 1; count < kSlots; ++count) {
    others.push_back(pool.Allocate(1));
    // Give or take the huge page that straddles the end.
    const int64_t resident = ResidentBytes(slots(0, kSlots));
    EXPECT_LT(resident, (kSlots - count + 1) * kLarge);
    EXPECT_GT(resident, (kSlots - count - 1) * kLarge);
  }
  EXPECT_EQ(pages.At({0, 0}).back(), std::byte{7});
  used.Reset();
  others.push_back(pool.Allocate(1));
  EXPECT_LT(ResidentBytes(slots(0, kSlots)), kLarge);
}

TEST(Pages, ThePoolWorksWhenThereIsNoThreadToPrefaultIt) {
  constexpr int64_t kLarge = int64_t{8} << 20;
  Pages pages(PageArena::Create({kLarge, kLarge}, 4 * kLarge).value());
  BlockPool pool({kLarge, kLarge}, 4 * kLarge, pages);
  pthread_attr_t usual;
  pthread_attr_t impossible;
  ASSERT_EQ(pthread_getattr_default_np(&usual), 0);
  pthread_attr_init(&impossible);
  pthread_attr_setstacksize(&impossible, size_t{1} << 60);
  pthread_setattr_default_np(&impossible);
  EXPECT_THROW(std::jthread([] {}), std::system_error);

  EXPECT_NO_THROW(pages.Prefault({4 * kLarge, 0}));
  EXPECT_NO_THROW(pool.Allocate(1).Reset());
  pthread_setattr_default_np(&usual);
  pthread_attr_destroy(&impossible);
  pthread_attr_destroy(&usual);
}

TEST(Pages, AnImpossibleBudgetIsAnError) {
  EXPECT_THAT(PageArena::Create({kSlotBytes}, int64_t{1} << 60).error().message,
              testing::HasSubstr("cannot reserve"));
}

}  // namespace
}  // namespace kvkeep
