#include "lib/store/pages.h"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace kvkeep {
namespace {

constexpr int64_t kSlotBytes = int64_t{128} * 1024;

int64_t ResidentBytes(std::span<std::byte> memory) {
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(memory.size() / page_bytes);
  EXPECT_EQ(mincore(memory.data(), memory.size(), pages.data()), 0);
  return page_bytes * std::ranges::count_if(pages, [](unsigned char page) { return page & 1; });
}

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

TEST(Pages, AnImpossibleBudgetIsAnError) {
  EXPECT_THAT(PageArena::Create({kSlotBytes}, int64_t{1} << 60).error().message,
              testing::HasSubstr("cannot reserve"));
}

}  // namespace
}  // namespace kvkeep
