#include "server/llama/file_digest.h"

#include <fmt/format.h>
#include <ggml-cpp.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string_view>
#include <system_error>
#include <vector>

#include "lib/base/digest.h"
#include "lib/base/home.h"
#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordVersion = 2;
constexpr size_t kReadBytes = size_t{1} << 20;  // Part of the digest's definition.

struct Stamp {
  std::string inode;
  std::string state;
};

// A stamp misses changes: times are coarse, a write through a mapping need not move them, and files
// of two read-only images can agree in all of it. The checksum sees those, at the speed of memory.
struct Record {
  std::string digest;
  uint64_t checksum = 0;
};

tl::unexpected<Error> CannotRead(const fs::path& file) {
  return Fail(ErrorCode::kIo, fmt::format("cannot read {}: {}", file.string(),
                                          std::generic_category().message(errno)));
}

Result<Stamp> StampOf(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) return CannotRead(file);
  return Stamp{.inode = fmt::format("{}-{}", status.st_dev, status.st_ino),
               .state = fmt::format("{}-{}-{}", status.st_size, status.st_ctim.tv_sec,
                                    status.st_ctim.tv_nsec)};
}

// `hasher`, unless it is null, gets the very same bytes.
Result<uint64_t> ChecksumOf(const fs::path& file, const FileHead& head, Hasher* hasher = nullptr) {
  std::ifstream stream(file, std::ios::binary);
  if (head.replaced_bytes > 0) stream.seekg(head.replaced_bytes);
  std::string_view unread_head = head.content;
  std::vector<char> chunk(kReadBytes);
  uint64_t checksum = 0;
  while (true) {
    const size_t filled = unread_head.copy(chunk.data(), chunk.size());
    unread_head.remove_prefix(filled);
    stream.read(chunk.data() + filled, chunk.size() - filled);
    const std::string_view bytes(chunk.data(), filled + stream.gcount());
    if (bytes.empty()) break;
    checksum = XXH3_64bits_withSeed(bytes.data(), bytes.size(), checksum);
    if (hasher != nullptr) hasher->Add("chunk", bytes);
  }
  if (!stream.eof()) return CannotRead(file);
  return checksum;
}

// A record's file is "VERSION DIGEST CHECKSUM SEAL". The seal ties the rest to the stamp, so a
// record that is stale, damaged or half written does not match.
std::string Seal(const Stamp& stamp, const Record& record) {
  return ToHex(Hasher()
                   .Add("inode", stamp.inode)
                   .Add("state", stamp.state)
                   .Add("digest", record.digest)
                   .Add("checksum", static_cast<int64_t>(record.checksum))
                   .Finish());
}

std::optional<Record> Recall(const fs::path& path, const Stamp& stamp) {
  int version = 0;
  Record record;
  std::string seal;
  std::ifstream(path) >> version >> record.digest >> record.checksum >> seal;
  if (version != kRecordVersion || seal != Seal(stamp, record)) return std::nullopt;
  return record;
}

void Remember(const fs::path& path, const Stamp& stamp, const Record& record) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::ofstream(path) << fmt::format("{} {} {} {}\n", kRecordVersion, record.digest,
                                     record.checksum, Seal(stamp, record));
}

constexpr const char* kAddedKeys = "kvkeep.added_keys";

bool HasNoBearingOnKv(std::string_view key) {
  return key.starts_with("general.sampling.") || key.starts_with("tokenizer.") ||
         key.starts_with("kvkeep.");
}

FileHead RemoveAddedKeys(gguf_context* file) {
  const int64_t list = gguf_find_key(file, kAddedKeys);
  if (list < 0 || gguf_get_kv_type(file, list) != GGUF_TYPE_ARRAY ||
      gguf_get_arr_type(file, list) != GGUF_TYPE_STRING ||
      gguf_get_arr_n(file, list) > static_cast<size_t>(gguf_get_n_kv(file))) {
    return {};
  }
  std::vector<std::string> keys = {kAddedKeys};
  for (size_t i = 0; i < gguf_get_arr_n(file, list); ++i) {
    keys.emplace_back(gguf_get_arr_str(file, list, i));
  }
  for (const std::string& key : keys) {
    if (HasNoBearingOnKv(key)) gguf_remove_key(file, key.c_str());
  }
  // Tensors' offsets count from the end of the head's padding, so they stay as they are.
  FileHead head{.content = std::string(gguf_get_meta_size(file), '\0'),
                .replaced_bytes = static_cast<int64_t>(gguf_get_data_offset(file))};
  gguf_get_meta_data(file, head.content.data());
  return head;
}

}  // namespace

Result<std::string> FileDigest(const fs::path& file, const FileHead& head) {
  const Result<Stamp> stamp = StampOf(file);
  if (!stamp) return Fail(stamp.error());
  const Result<fs::path> path =
      HomeDirectory().map([&](const fs::path& home) { return home / "digests" / stamp->inode; });
  const std::optional<Record> known = path ? Recall(*path, *stamp) : std::nullopt;
  if (known && ChecksumOf(file, head) == known->checksum) return known->digest;

  Hasher hasher;
  return ChecksumOf(file, head, &hasher).map([&](uint64_t checksum) {
    const Record record{ToHex(hasher.Finish()), checksum};
    if (path) Remember(*path, *stamp, record);
    return record.digest;
  });
}

std::string FileState(const fs::path& file) {
  return StampOf(file)
      .map([](const Stamp& stamp) { return stamp.inode + "-" + stamp.state; })
      .value_or("");
}

Result<FileHead> HeadWithoutAddedKeys(const std::filesystem::path& gguf) {
  FileHead head;
  const Status read = InitializeLlama().and_then([&] {
    return CallLlama(ErrorCode::kIo, [&] {
      const gguf_context_ptr file(
          gguf_init_from_file(gguf.c_str(), {.no_alloc = true, .ctx = nullptr}));
      if (file) head = RemoveAddedKeys(file.get());
      return file != nullptr;
    });
  });
  if (read) return head;
  return Fail(read.error().code,
              fmt::format("cannot read {}: {}", gguf.string(), read.error().message));
}

}  // namespace kvkeep
