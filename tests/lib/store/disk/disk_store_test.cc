#include <gmock/gmock.h>

#include "lib/store/disk/fixture.h"
#include "lib/store/disk/folder.h"

namespace kvkeep::disk {
namespace {

namespace fs = std::filesystem;
using std::chrono::hours;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST_F(DiskStoreTest, BlocksOfEverySizeSurviveARestart) {
  Open(64 * kMiB);
  ASSERT_TRUE(Write(Range(0, 40), 2));
  ASSERT_TRUE(Write(Range(40, 20), 90));
  ASSERT_TRUE(Write(Range(60, 2), 1280));
  EXPECT_EQ(Read(Range(0, 70)), Range(0, 62));
  Open(64 * kMiB);
  EXPECT_EQ(Touch(Range(0, 70)), Range(0, 62));
  EXPECT_EQ(Read({61, 3, 99, 45, 3}), (Numbers{61, 3, 45, 3}));
  EXPECT_EQ(store->stats().bytes, (80 + 1800 + 2560) * kPageBytes);
  EXPECT_EQ(store->stats().damaged_entries, 0);
}

TEST_F(DiskStoreTest, ABlockIsWrittenOnceAndAHitWritesNothing) {
  Open(kMiB);
  ASSERT_TRUE(Write({1, 2, 1}, 2));
  const std::string index = ReadFile(FileNamed("index"));
  ASSERT_TRUE(Write({2, 1}, 2));
  EXPECT_THAT(Touch({1}), ElementsAre(1));
  ASSERT_TRUE(store->Flush());
  EXPECT_EQ(store->stats().written_bytes, 4 * kPageBytes);
  EXPECT_EQ(ReadFile(FileNamed("index")), index);
}

TEST_F(DiskStoreTest, ABlockIsInvisibleUnderAnotherOwner) {
  Open(kMiB);
  WriteEach({1}, 2);
  const std::vector<BlockName> names = {NameOf(1), {NameOf(kBlocksPerOwner).owner, NameOf(1).id}};
  ASSERT_TRUE(store->Remove(names[1], kNoDeadline));
  EXPECT_THAT(store->Contains(names, kNoDeadline).value(), ElementsAre(true, false));
}

TEST_F(DiskStoreTest, RemoveDestroysABlockEvenFromWithinARead) {
  Open(kMiB);
  WriteEach({1, 2}, 2);
  ASSERT_TRUE(
      store->Read(std::array{NameOf(1)}, kNoDeadline, [&](size_t, const StoredBlock& block) {
        EXPECT_EQ(block.used_at, used_at);
        EXPECT_TRUE(store->Remove(block.name, kNoDeadline));
      }));
  EXPECT_FALSE(FolderHolds(MarkerOf(1)));
  EXPECT_TRUE(FolderHolds(MarkerOf(2)));
  WriteEach({1}, 2);
  EXPECT_THAT(Read({1, 2}), ElementsAre(1, 2));
}

TEST_F(DiskStoreTest, EraseOwnerAlsoDestroysWhatEvictionLeftBehind) {
  Open(kMiB);
  WriteEach({1, kBlocksPerOwner}, 8);
  WriteEach({2}, 2, /*quota_bytes=*/8 * kPageBytes);
  ASSERT_THAT(Read({1, 2}), ElementsAre(2));
  ASSERT_TRUE(FolderHolds(MarkerOf(1)));
  ASSERT_TRUE(store->EraseOwners({NameOf(1).owner}, kNoDeadline));
  EXPECT_FALSE(FolderHolds(MarkerOf(1)));
  EXPECT_FALSE(FolderHolds(MarkerOf(2)));
  Open(kMiB);
  EXPECT_THAT(Read({1, 2, kBlocksPerOwner}), ElementsAre(kBlocksPerOwner));
}

TEST_F(DiskStoreTest, ExpiredBlocksAreInvisibleAndThenDestroyed) {
  Open(kMiB);
  WriteEach({1}, 2);
  used_at -= hours(2);
  WriteEach({2, 3}, 2);
  options.ttl = hours(1);
  Open(kMiB);
  WriteEach({4}, 2);
  EXPECT_THAT(Touch({1, 2, 3, 4}), ElementsAre(1));
  EXPECT_THAT(Read({1, 2, 3, 4}), ElementsAre(1));
  used_at += hours(2);
  WriteEach({3}, 2);
  ASSERT_TRUE(FolderHolds(MarkerOf(2)));
  ASSERT_TRUE(store->Expire());
  EXPECT_FALSE(FolderHolds(MarkerOf(2)));
  EXPECT_THAT(Read({1, 2, 3, 4}), ElementsAre(1, 3));
}

TEST_F(DiskStoreTest, OtherNumericsIdsAreReportedWhileTheirBlocksLast) {
  options.numerics_id = "0123456789abcdef";
  Open(kMiB);
  WriteEach({1}, 2);
  options.numerics_id = "new";
  Open(kMiB);
  WriteEach({2}, 2);
  EXPECT_THAT(store->OtherNumericsIds(kNoDeadline).value(), ElementsAre("0123456789abcdef"));
  ASSERT_TRUE(store->Remove(NameOf(1), kNoDeadline));
  EXPECT_THAT(store->OtherNumericsIds(kNoDeadline).value(), IsEmpty());
}

TEST_F(DiskStoreTest, ASecretIsSwappedOnlyFromItsValueAndOverwritten) {
  Open(kMiB);
  const std::string longest(kMaxSecretRecordBytes, '\0');
  EXPECT_TRUE(Swap(1, "", "the first secret"));
  EXPECT_FALSE(Swap(1, "", "another"));
  EXPECT_TRUE(FolderHolds("the first secret"));
  EXPECT_TRUE(Swap(1, "the first secret", longest));
  EXPECT_FALSE(FolderHolds("the first secret"));
  EXPECT_FALSE(store->SwapSecret(NameOf(1).id, longest, longest + "x", kNoDeadline));
  Open(kMiB);
  EXPECT_EQ(Secret(1), longest);
  EXPECT_EQ(Secret(2), "");
}

TEST_F(DiskStoreTest, OnlyTheUserMayReadTheFolder) {
  folder /= "nested/";
  Open(kMiB);
  WriteEach({1}, 2);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms(0700));
  for (const auto& file : fs::directory_iterator(folder)) {
    EXPECT_EQ(file.status().permissions(), fs::perms(0600)) << file;
  }
}

TEST_F(DiskStoreTest, AFolderOfANewerVersionIsRefusedAndLeftAlone) {
  fs::create_directory(folder);
  const fs::path newer = folder / MakeFileName(kFormatVersion + 1, kIndexRole);
  WriteFile(newer, "from the future");
  EXPECT_THAT(OpenError(kMiB), HasSubstr("has format version 2"));
  EXPECT_THAT(std::vector<fs::path>(fs::directory_iterator(folder), {}), ElementsAre(newer));
  EXPECT_EQ(ReadFile(newer), "from the future");
}

TEST_F(DiskStoreTest, BadOptionsAndBlocksAreRefusedByName) {
  EXPECT_THAT(OpenError(0), HasSubstr("positive size"));
  EXPECT_THAT(OpenError(kMiB / 16), HasSubstr("too small"));
  Open(kMiB);
  WriteEach({1}, 2);
  EXPECT_THAT(Write({2}, 256).error().message, HasSubstr("too large"));
  const std::array<std::byte, 100> odd{};
  EXPECT_THAT(store->Write(std::array{StoredBlock{.payload = odd}}, 0, kNoDeadline).error().message,
              HasSubstr("multiples of 4096"));
  EXPECT_THAT(Read({1, 2}), ElementsAre(1));
  folder = FileNamed("index");
  EXPECT_THAT(OpenError(kMiB), HasSubstr("Not a directory"));
  options.numerics_id = std::string(17, 'x');
  EXPECT_THAT(OpenError(kMiB), HasSubstr("at most 16"));
}

}  // namespace
}  // namespace kvkeep::disk
