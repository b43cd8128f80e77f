#include "lib/store/disk/fixture.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <numeric>
#include <set>
#include <sstream>
#include <stdexcept>

#include "lib/memory/buffer.h"
#include "lib/store/disk/file.h"

namespace kvkeep::disk {
namespace {

namespace fs = std::filesystem;

std::vector<BlockName> NamesOf(const Numbers& numbers) {
  std::vector<BlockName> names(numbers.size());
  std::ranges::transform(numbers, names.begin(), NameOf);
  return names;
}

std::string PayloadOf(int number, int64_t pages) {
  std::string payload(pages * kPageBytes, static_cast<char>(number | 1));
  for (int64_t page = 0; page < pages; ++page) {
    const std::string start = MarkerOf(number) + std::to_string(pages - page);
    start.copy(&payload[page * kPageBytes], start.size());
  }
  return payload;
}

std::array<uint8_t, 48> SealOf(int number) {
  std::array<uint8_t, 48> seal{};
  std::ranges::copy(MarkerOf(number), seal.begin());
  seal.back() = 1;
  return seal;
}

}  // namespace

Numbers Range(int first, int count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

BlockName NameOf(int number) {
  return {{static_cast<uint8_t>(number / kBlocksPerOwner)}, Hasher().Add("n", number).Finish()};
}

std::string MarkerOf(int number) { return "<block " + std::to_string(number) + ">"; }

std::string ReadFile(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

void WriteFile(const fs::path& path, std::string_view content) { std::ofstream(path) << content; }

DiskStoreTest::DiskStoreTest() : used_at(WallNow()) {}

void DiskStoreTest::Open(int64_t capacity_bytes) {
  store.reset();
  auto opened = OpenDiskStore({folder, capacity_bytes, options});
  if (!opened) throw std::runtime_error(opened.error().message);
  store = *std::move(opened);
}

std::string DiskStoreTest::OpenError(int64_t capacity_bytes) const {
  const auto opened = OpenDiskStore({folder, capacity_bytes, options});
  return opened ? "" : opened.error().message;
}

Status DiskStoreTest::Write(const Numbers& numbers, int64_t pages, int64_t quota_bytes) const {
  const int64_t bytes = pages * kPageBytes;
  const kernels::Buffer buffer(std::ssize(numbers) * bytes);
  std::vector<StoredBlock> blocks;
  for (const int number : numbers) {
    const auto payload = buffer.bytes().subspan(blocks.size() * bytes, bytes);
    std::memcpy(payload.data(), PayloadOf(number, pages).data(), bytes);
    blocks.push_back({NameOf(number), used_at, SealOf(number), payload});
  }
  return store->Write(blocks, quota_bytes, kNoDeadline);
}

void DiskStoreTest::WriteEach(const Numbers& numbers, int64_t pages, int64_t quota_bytes) const {
  for (const int number : numbers) {
    const Status written = Write({number}, pages, quota_bytes);
    ASSERT_TRUE(written) << written.error().message;
  }
}

Numbers DiskStoreTest::Touch(const Numbers& numbers) const {
  const std::vector<bool> present = store->Contains(NamesOf(numbers), kNoDeadline).value();
  Numbers found;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (present[i]) found.push_back(numbers[i]);
  }
  return found;
}

Numbers DiskStoreTest::Read(const Numbers& numbers, Numbers* wrong) const {
  Numbers found;
  Numbers mismatched;
  const auto check = [&](size_t i, const StoredBlock& block) {
    const std::string_view payload(reinterpret_cast<const char*>(block.payload.data()),
                                   block.payload.size());
    const bool right = block.name.id == NameOf(numbers[i]).id && block.seal == SealOf(numbers[i]) &&
                       payload == PayloadOf(numbers[i], std::ssize(payload) / kPageBytes);
    (right ? found : mismatched).push_back(numbers[i]);
  };
  EXPECT_TRUE(store->Read(NamesOf(numbers), kNoDeadline, check));
  if (wrong != nullptr) {
    *wrong = mismatched;
  } else {
    EXPECT_EQ(mismatched, Numbers());
  }
  return found;
}

std::string DiskStoreTest::Secret(int number) const {
  return store->GetSecret(NameOf(number).id, kNoDeadline).value();
}

bool DiskStoreTest::Swap(int number, std::string_view expected, std::string_view desired) const {
  return store->SwapSecret(NameOf(number).id, expected, desired, kNoDeadline).value();
}

int64_t DiskStoreTest::FolderBytes() const {
  int64_t apparent = 0;
  int64_t allocated = 0;
  const auto add = [&](const fs::path& path) {
    struct stat info{};
    lstat(path.c_str(), &info);
    apparent += info.st_size;
    allocated += info.st_blocks * S_BLKSIZE;
  };
  add(folder);
  for (const fs::path& path : fs::recursive_directory_iterator(folder)) add(path);
  return std::max(apparent, allocated);
}

fs::path DiskStoreTest::FileNamed(std::string_view part) const {
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (path.filename().native().find(part) != std::string::npos) return path;
  }
  throw std::runtime_error("no file is named " + std::string(part));
}

bool DiskStoreTest::FolderHolds(std::string_view text) const {
  return std::ranges::any_of(fs::directory_iterator(folder), [&](const fs::path& path) {
    return ReadFile(path).find(text) != std::string::npos;
  });
}

}  // namespace kvkeep::disk
