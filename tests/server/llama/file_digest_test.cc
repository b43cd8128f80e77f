#include "server/llama/file_digest.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "lib/base/home.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

class FileDigestTest : public testing::Test {
 protected:
  FileDigestTest() {
    setenv("KVKEEP_HOME", home.c_str(), /*overwrite=*/1);
    std::ofstream(file) << "weights";
  }
  ~FileDigestTest() override { setenv("KVKEEP_HOME", usual_home.c_str(), /*overwrite=*/1); }

  std::string TheDigest() const { return Must(FileDigest(file)); }
  fs::path Record() const { return *fs::directory_iterator(home / "digests"); }

  // Whether TheDigest hashes the file again, which shows in its writing the record again.
  bool Rehashes(const std::string& expected) const {
    const auto long_ago = std::chrono::floor<std::chrono::hours>(fs::file_time_type::clock::now()) -
                          std::chrono::hours(2);
    fs::last_write_time(Record(), long_ago);
    EXPECT_EQ(TheDigest(), expected);
    return fs::last_write_time(Record()) != long_ago;
  }

  const fs::path usual_home = Must(HomeDirectory());
  const fs::path folder = ScratchFolder();
  const fs::path home = folder / "home";
  const fs::path file = folder / "model";
};

TEST_F(FileDigestTest, HashesAnUnchangedFileOnce) { EXPECT_FALSE(Rehashes(TheDigest())); }

TEST_F(FileDigestTest, SeesAChangeThatKeepsTheSizeAndModificationTime) {
  const std::string before = TheDigest();
  const fs::file_time_type modified = fs::last_write_time(file);
  while (fs::last_write_time(file) == modified) std::ofstream(file) << "Weights";
  fs::last_write_time(file, modified);
  EXPECT_NE(TheDigest(), before);
}

// Only the first write to a page moves the file's times.
TEST_F(FileDigestTest, SeesAWriteThroughAMappingThatMovesNoTime) {
  const int descriptor = open(file.c_str(), O_RDWR);
  auto* bytes =
      static_cast<char*>(mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
  close(descriptor);
  ASSERT_NE(bytes, MAP_FAILED);
  bytes[0] = 'a';
  const std::string before = TheDigest();
  bytes[0] = 'b';
  EXPECT_NE(TheDigest(), before);
  bytes[0] = 'a';
  EXPECT_EQ(TheDigest(), before);
  munmap(bytes, 1);
}

TEST_F(FileDigestTest, ReplacesARecordThatIsDamagedOrOfAnotherVersion) {
  const std::string digest = TheDigest();
  for (const int offset : {0, 10, 100}) {
    std::fstream(Record()).seekp(offset).put(offset == 0 ? '1' : 'x');
    EXPECT_TRUE(Rehashes(digest)) << offset;
  }
  fs::resize_file(Record(), 0);
  EXPECT_TRUE(Rehashes(digest));
  EXPECT_FALSE(Rehashes(digest));
}

TEST_F(FileDigestTest, NeedsNoWritableHome) {
  const std::string digest = TheDigest();
  setenv("KVKEEP_HOME", (file / "below a file").c_str(), /*overwrite=*/1);
  EXPECT_EQ(TheDigest(), digest);
}

}  // namespace
}  // namespace kvkeep
