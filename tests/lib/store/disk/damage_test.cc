#include <gmock/gmock.h>

#include <functional>
#include <map>

#include "lib/store/disk/fixture.h"
#include "lib/store/disk/folder.h"

namespace kvkeep::disk {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr int64_t kCapacityBytes = 3 * kMiB;
constexpr int kBlocks = 40;  // Of 8 pages: enough for two data files and three pages of index.

class DamageTest : public DiskStoreTest {
 protected:
  void Fill() {
    store.reset();
    fs::remove_all(folder);
    Open(kCapacityBytes);
    ASSERT_TRUE(Write(Range(0, kBlocks), 8));
    ASSERT_TRUE(Swap(1, "", "secret"));
  }

  // Does what the store's user does, and returns whether the damage was seen by either.
  bool Recover() {
    Numbers wrong;
    Read(Range(0, kBlocks), &wrong);
    for (const int number : wrong) EXPECT_TRUE(store->Remove(NameOf(number), kNoDeadline));
    EXPECT_TRUE(Write(Range(0, kBlocks), 8));
    const bool seen = !wrong.empty() || store->stats().damaged_entries > 0;
    EXPECT_LE(FolderBytes(), kCapacityBytes);
    Open(kCapacityBytes);
    EXPECT_EQ(Read(Range(0, kBlocks)), Range(0, kBlocks));
    EXPECT_EQ(Secret(1), "secret");
    EXPECT_EQ(store->stats().damaged_entries, 0);
    return seen;
  }
};

void FlipBit(const fs::path& path) {
  std::string content = ReadFile(path);
  content[50] ^= 4;
  WriteFile(path, content);
}

TEST_F(DamageTest, AnyDamageToAnyOneFileIsSeenAndHealed) {
  const std::map<std::string, std::function<void(const fs::path&)>> faults = {
      {"emptied", [](const auto& path) { fs::resize_file(path, 0); }},
      {"cut short", [](const auto& path) { fs::resize_file(path, 100); }},
      {"zeroed", [](const auto& path) { WriteFile(path, std::string(fs::file_size(path), '\0')); }},
      {"bit flipped", FlipBit},
      {"deleted", [](const auto& path) { fs::remove(path); }}};
  for (const auto& [name, fault] : faults) {
    for (const char* file : {"data00", "index", "secrets0", "secrets1"}) {
      SCOPED_TRACE(name + " " + file);
      Fill();
      store.reset();
      fault(FileNamed(file));
      Open(kCapacityBytes);
      EXPECT_TRUE(Recover());
    }
  }
  Fill();
  EXPECT_FALSE(Recover());
}

TEST_F(DamageTest, SwappedFilesAreSeenAndHealed) {
  for (const auto& [one, other] :
       {std::pair("data00", "data01"), std::pair("data00", "index"), std::pair("index", "secrets0"),
        std::pair("data01", "secrets1")}) {
    SCOPED_TRACE(std::string(one) + " " + other);
    Fill();
    store.reset();
    const std::string content = ReadFile(FileNamed(one));
    WriteFile(FileNamed(one), ReadFile(FileNamed(other)));
    WriteFile(FileNamed(other), content);
    Open(kCapacityBytes);
    EXPECT_TRUE(Recover());
  }
}

TEST_F(DamageTest, FilesGrownToAbsurdSizesAreCutBack) {
  Fill();
  store.reset();
  for (const char* file : {"index", "secrets0"}) fs::resize_file(FileNamed(file), kMiB << 20);
  WriteFile(folder / MakeFileName(kFormatVersion, 9), std::string(4 * kMiB, 'x'));
  Open(kCapacityBytes);
  EXPECT_EQ(Read(Range(0, kBlocks)), Range(0, kBlocks));
  EXPECT_TRUE(Recover());
}

TEST_F(DamageTest, AFlippedRecordCostsOnlyItsBlock) {
  Fill();
  store.reset();
  FlipBit(FileNamed("index"));
  Open(kCapacityBytes);
  EXPECT_EQ(Read(Range(0, kBlocks)), Range(1, kBlocks - 1));
  EXPECT_EQ(store->stats().damaged_entries, 1);
}

TEST_F(DamageTest, AStaleRecordLosesToTheOneThatTookItsPages) {
  Open(kMiB);
  WriteEach({1}, 2);
  const std::string stale = ReadFile(FileNamed("index")).substr(0, kRecordBytes);
  WriteEach({2}, 2, /*quota_bytes=*/2 * kPageBytes);
  store.reset();
  WriteFile(FileNamed("index"),
            ReadFile(FileNamed("index")).replace(kRecordBytes, kRecordBytes, stale));
  Open(kMiB);
  EXPECT_THAT(Read({1, 2}), ElementsAre(2));
  EXPECT_EQ(store->stats().damaged_entries, 1);
}

TEST_F(DamageTest, AHalfFinishedSwapIsFinished) {
  Fill();
  const std::string before = ReadFile(FileNamed("secrets1"));
  ASSERT_TRUE(Swap(1, "secret", "replaced"));
  store.reset();
  WriteFile(FileNamed("secrets1"), before);
  Open(kCapacityBytes);
  EXPECT_EQ(Secret(1), "replaced");
  EXPECT_FALSE(FolderHolds("secret"));
}

TEST_F(DamageTest, AFileTruncatedWhileOpenCostsOnlyItsBlocks) {
  Fill();
  fs::resize_file(FileNamed("data01"), 0);
  EXPECT_EQ(Read(Range(0, kBlocks)), Range(0, 32));
  EXPECT_EQ(Touch(Range(0, kBlocks)), Range(0, 32));
  EXPECT_EQ(store->stats().damaged_entries, kBlocks - 32);
  EXPECT_TRUE(Recover());
}

TEST_F(DamageTest, AFolderDeletedWhileOpenIsMadeAgainWithItsSecrets) {
  Fill();
  fs::remove_all(folder);
  ASSERT_TRUE(store->Expire());
  EXPECT_THAT(Touch(Range(0, kBlocks)), IsEmpty());
  EXPECT_THAT(OpenError(kCapacityBytes), testing::HasSubstr("in use"));
  EXPECT_TRUE(Recover());
}

TEST_F(DamageTest, ADeletedFolderThatAnotherStoreTookIsLeftToIt) {
  Fill();
  fs::remove_all(folder);
  auto other = OpenDiskStore({folder, kCapacityBytes, options});
  ASSERT_TRUE(other);
  EXPECT_THAT(Write({1}, 2).error().message, testing::HasSubstr("in use"));
  EXPECT_THAT(Read({1}), IsEmpty());
  other->reset();
  EXPECT_TRUE(Recover());
}

}  // namespace
}  // namespace kvkeep::disk
