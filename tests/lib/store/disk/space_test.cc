#include "lib/store/disk/space.h"

#include <gtest/gtest.h>

namespace kvkeep::disk {
namespace {

TEST(SpaceTest, SuccessiveBlocksAreAdjacentInReusedSpaceToo) {
  Space space({100}, 1000);
  ASSERT_TRUE(space.Claim(std::array{Extent{10, 1}, Extent{60, 1}, Extent{99, 1}}));
  for (int64_t address = 11; address < 51; address += 10) {
    EXPECT_EQ(space.Allocate(10, 0).at(0).address, address);
  }
}

TEST(SpaceTest, ABlockIsScatteredOverAtMostFifteenExtents) {
  Space space({40}, 1000);
  for (int64_t page = 1; page < 40; page += 2)
    ASSERT_TRUE(space.Claim(std::array{Extent{page, 1}}));
  EXPECT_TRUE(space.Allocate(kMaxExtents + 1, 0).empty());
  EXPECT_EQ(space.Allocate(kMaxExtents, 0).size(), kMaxExtents);
  EXPECT_EQ(space.free_pages(), 5);
}

TEST(SpaceTest, AFailedClaimChangesNothing) {
  Space space({10}, 1000);
  EXPECT_FALSE(space.Claim(std::array{Extent{0, 4}, Extent{3, 2}}));
  EXPECT_FALSE(space.Claim(std::array{Extent{8, 3}}));
  EXPECT_FALSE(space.Claim(std::array{Extent{Extent::Address(1, 0), 1}}));
  EXPECT_TRUE(space.Claim(std::array{Extent{0, 10}}));
}

}  // namespace
}  // namespace kvkeep::disk
