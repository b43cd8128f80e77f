#include "lib/base/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <system_error>
#include <tuple>

namespace kvkeep {
namespace {

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

tl::unexpected<Error> SystemError(std::string_view verb, const std::filesystem::path& path) {
  return Fail(ErrorCode::kIo, fmt::format("cannot {} {}: {}", verb, path.string(),
                                          std::generic_category().message(errno)));
}

bool Sync(const File& file) {
  return file && std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0;
}

}  // namespace

Result<std::string> ReadSmallFile(const std::filesystem::path& path, size_t max_bytes) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) return SystemError("read", path);
  // In pieces, so that memory follows the file and not the limit.
  constexpr size_t kPieceBytes = 64 << 10;
  std::string content;
  for (size_t read = kPieceBytes; read == kPieceBytes && content.size() <= max_bytes;) {
    const size_t start = content.size();
    content.resize(start + kPieceBytes);
    read = std::fread(content.data() + start, 1, kPieceBytes, file.get());
    content.resize(start + read);
  }
  if (std::ferror(file.get()) != 0) return SystemError("read", path);
  if (content.size() > max_bytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} is larger than the limit of {} bytes", path.string(), max_bytes));
  }
  return content;
}

Result<std::vector<std::filesystem::path>> ListFolder(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (!error || error == std::errc::no_such_file_or_directory) return paths;
  return Fail(ErrorCode::kIo, fmt::format("cannot read {}: {}", folder.string(), error.message()));
}

Status MakePrivateFolder(const std::filesystem::path& folder) {
  std::error_code ignored;  // Making it reports it.
  if (folder.empty() || std::filesystem::exists(folder, ignored)) return {};
  if (!folder.has_relative_path()) return SystemError("read", folder);
  if (Status made = MakePrivateFolder(folder.parent_path()); !made) return made;
  const bool done = (mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST) &&
                    Sync(File(std::fopen((folder / "..").c_str(), "re")));
  return done ? Status() : SystemError("write", folder);
}

Status WritePrivateFile(const std::filesystem::path& path, std::string_view content,
                        IfPresent if_present) {
  std::ignore = MakePrivateFolder(path.parent_path());  // Making the file reports it.
  // The content is durable before it has its name, so a crash leaves the old file or the new. Where
  // rename replaces a file, link fails, so that of two writers at once the first wins.
  std::string draft = path.string() + ".XXXXXX";
  const int descriptor = mkostemp(draft.data(), O_CLOEXEC);
  if (descriptor < 0) return SystemError("write", path);
  const File file(fdopen(descriptor, "wb"));

  const bool done = file &&
                    std::fwrite(content.data(), 1, content.size(), file.get()) == content.size() &&
                    Sync(file) &&
                    (if_present == IfPresent::kReplace
                         ? std::rename(draft.c_str(), path.c_str()) == 0
                         : link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST) &&
                    Sync(File(std::fopen(path.parent_path().c_str(), "re")));
  Status status = done ? Status() : SystemError("write", path);
  unlink(draft.c_str());
  return status;
}

Status WithFileLock(const std::filesystem::path& file, const std::function<Status()>& work) {
  if (Status made = MakePrivateFolder(file.parent_path()); !made) return made;
  // NFS locks only a file that is open for writing.
  const int descriptor = open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  bool locked = descriptor >= 0;
  while (locked && flock(descriptor, LOCK_EX) != 0) locked = errno == EINTR;
  Status status = locked ? work() : SystemError("lock", file);
  // A child that was forked meanwhile would keep the lock past a mere close.
  if (locked) flock(descriptor, LOCK_UN);
  if (descriptor >= 0) close(descriptor);
  return status;
}

}  // namespace kvkeep
