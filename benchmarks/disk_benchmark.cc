// Usage: disk_benchmark FOLDER [GIGABYTES [BLOCK_BYTES]]
//
// Writes and reads that much in a new folder within FOLDER, three ways: with bare direct I/O in one
// large file, in a file per block, and through the disk store, which it then reopens. One thread
// writes and four read, 4 MiB at a time; reads come in random order.
#include <fcntl.h>
#include <fmt/format.h>
#include <sodium.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <thread>

#include "lib/base/check.h"
#include "lib/memory/buffer.h"
#include "lib/store/disk/disk_store.h"
#include "lib/store/disk/file.h"

namespace kvkeep::disk {
namespace {

namespace fs = std::filesystem;

constexpr int kReaders = 4;
constexpr Deadline kNoDeadline = Deadline::max();

struct Workload {
  int64_t batch_bytes() const { return batch_blocks * block_bytes; }

  fs::path folder;
  int64_t block_bytes;
  int64_t batch_blocks;
  int64_t batches;
};

// Moves one batch to or from `memory`.
using Transfer = std::function<void(int64_t batch, std::span<std::byte> memory)>;

double Seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void ReadAllBatches(const Workload& load, const Transfer& read) {
  std::vector<int64_t> order(load.batches);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(load.batches));
  std::atomic<size_t> next = 0;
  std::array<std::jthread, kReaders> readers;
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      const kernels::Buffer buffer(load.batch_bytes());
      for (size_t i = next++; i < order.size(); i = next++) read(order[i], buffer.bytes());
    });
  }
}

void Measure(const char* name, const Workload& load, const Transfer& write,
             const std::function<void()>& flush, const Transfer& read) {
  const kernels::Buffer buffer(load.batch_bytes());
  randombytes_buf(buffer.bytes().data(), buffer.bytes().size());
  const double write_seconds = Seconds([&] {
    for (int64_t batch = 0; batch < load.batches; ++batch) write(batch, buffer.bytes());
    flush();
  });
  const double read_seconds = Seconds([&] { ReadAllBatches(load, read); });
  const double megabytes = 1e-6 * load.batches * load.batch_bytes();
  fmt::print("{:<16} write {:6.0f} MB/s   read {:6.0f} MB/s\n", name, megabytes / write_seconds,
             megabytes / read_seconds);
}

void OpenDirect(File& file, const fs::path& path) {
  KVKEEP_CHECK(file.Open(AT_FDCWD, path, O_RDWR | O_CREAT));
  file.BypassPageCache();
}

void MeasureOneFile(const Workload& load) {
  File file;
  OpenDirect(file, load.folder / "raw");
  Measure(
      "one large file", load,
      [&](int64_t batch, auto memory) { KVKEEP_CHECK(file.Write(batch * memory.size(), memory)); },
      [&] { KVKEEP_CHECK(file.Sync()); },
      [&](int64_t batch, auto memory) { KVKEEP_CHECK(file.Read(batch * memory.size(), memory)); });
}

void MeasureFilePerBlock(const Workload& load) {
  const auto each_block = [&](bool writes) -> Transfer {
    return [&load, writes](int64_t batch, std::span<std::byte> memory) {
      for (int64_t i = 0; i < load.batch_blocks; ++i) {
        File file;
        OpenDirect(file, load.folder / fmt::format("{}-{}", batch, i));
        const auto block = memory.subspan(i * load.block_bytes, load.block_bytes);
        KVKEEP_CHECK(writes ? file.Write(0, block) : file.Read(0, block));
      }
    };
  };
  File folder;
  KVKEEP_CHECK(folder.Open(AT_FDCWD, load.folder, O_DIRECTORY));
  Measure(
      "file per block", load, each_block(true), [&] { syncfs(folder.descriptor()); },
      each_block(false));
}

std::vector<BlockName> NamesOf(const Workload& load, int64_t batch) {
  std::vector<BlockName> names(load.batch_blocks);
  for (int64_t i = 0; i < load.batch_blocks; ++i) {
    names[i].id = Hasher().Add("batch", batch).Add("block", i).Finish();
  }
  return names;
}

void MeasureOpening(const DiskStoreOptions& options) {
  for (const fs::path& path : fs::directory_iterator(options.directory)) {
    File file;
    KVKEEP_CHECK(file.Open(AT_FDCWD, path, O_RDONLY));
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }
  std::unique_ptr<BlockStore> store;
  const double seconds = Seconds([&] { store = OpenDiskStore(options).value(); });
  fmt::print("opening {:.1f} GB, with none of it cached: {:.3f} s\n", 1e-9 * store->stats().bytes,
             seconds);
}

void MeasureStore(const Workload& load) {
  const DiskStoreOptions options{load.folder, 2 * load.batches * load.batch_bytes()};
  std::unique_ptr<BlockStore> store = OpenDiskStore(options).value();
  const auto write = [&](int64_t batch, std::span<std::byte> memory) {
    std::vector<StoredBlock> blocks;
    for (const BlockName& name : NamesOf(load, batch)) {
      blocks.push_back({.name = name, .payload = memory.first(load.block_bytes)});
      memory = memory.subspan(load.block_bytes);
    }
    KVKEEP_CHECK(store->Write(blocks, 0, kNoDeadline));
  };
  const auto read = [&](int64_t batch, std::span<std::byte>) {
    int64_t found = 0;
    KVKEEP_CHECK(store->Read(NamesOf(load, batch), kNoDeadline, [&](auto&&...) { ++found; }));
    KVKEEP_CHECK(found == load.batch_blocks);
  };
  Measure("disk store", load, write, [&] { KVKEEP_CHECK(store->Flush()); }, read);
  store.reset();
  MeasureOpening(options);
}

void Run(const fs::path& parent, double gigabytes, int64_t block_bytes) {
  Workload load{parent / fmt::format("kvkeep-benchmark-{}", getpid()), block_bytes,
                std::max<int64_t>((4 << 20) / block_bytes, 1)};
  load.batches = 1 + gigabytes * 1e9 / load.batch_bytes();
  for (const auto measure : {MeasureOneFile, MeasureFilePerBlock, MeasureStore}) {
    KVKEEP_CHECK(fs::create_directory(load.folder));
    measure(load);
    fs::remove_all(load.folder);
    sync();
  }
}

}  // namespace
}  // namespace kvkeep::disk

int main(int argc, char** argv) try {
  const double gigabytes = argc > 2 ? std::stod(argv[2]) : 1;
  const int64_t block_bytes = argc > 3 ? std::stoll(argv[3]) : 368'640;
  if (argc < 2 || !(gigabytes > 0) || block_bytes <= 0 || block_bytes % 4096 != 0) {
    throw std::invalid_argument("sizes must be positive, and BLOCK_BYTES a multiple of 4096");
  }
  kvkeep::disk::Run(argv[1], gigabytes, block_bytes);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\nusage: disk_benchmark FOLDER [GIGABYTES [BLOCK_BYTES]]\n",
               error.what());
  return 2;
}
