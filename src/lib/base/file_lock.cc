#include "lib/base/file_lock.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "lib/base/files.h"

namespace kvkeep {

Status WithFileLock(const std::filesystem::path& file, const std::function<Status()>& work) {
  if (Status made = MakePrivateFolder(file.parent_path()); !made) return made;
  // NFS locks only a file that is open for writing.
  const int descriptor = open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  bool locked = descriptor >= 0;
  while (locked && flock(descriptor, LOCK_EX) != 0) locked = errno == EINTR;
  Status status = locked
                      ? work()
                      : Fail(ErrorCode::kIo, fmt::format("cannot lock {}: {}", file.string(),
                                                         std::generic_category().message(errno)));
  // A child that was forked meanwhile would keep the lock past a mere close.
  if (locked) flock(descriptor, LOCK_UN);
  if (descriptor >= 0) close(descriptor);
  return status;
}

}  // namespace kvkeep
