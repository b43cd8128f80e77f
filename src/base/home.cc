#include "base/home.h"

#include <fmt/format.h>

#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/digest.h"
#include "base/files.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxStateFileBytes = size_t{1} << 20;

enum class IfDifferent { kLeave, kMoveBeside };

std::optional<fs::path> FolderOf(const char* variable, const char* below) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return fs::path(value) / below;
}

Status MoveStateFile(const fs::path& from, const fs::path& to, IfDifferent if_different) {
  std::error_code error;
  const Result<std::string> content = ReadSmallFile(from, kMaxStateFileBytes);
  // If it has gone, another process has moved it.
  if (!content) return fs::exists(from, error) ? Fail(content.error()) : Status();
  const Result<std::string> copy = WritePrivateFile(to, *content, IfPresent::kKeep).and_then([&] {
    return ReadSmallFile(to, kMaxStateFileBytes);
  });
  if (!copy) return Fail(copy.error());
  if (*copy != *content) {
    if (if_different == IfDifferent::kLeave) return {};
    const Digest suffix = Hasher().Add("content", *content).Finish();
    const std::string beside = fmt::format("{}-{}", to.string(), ToHex(std::span(suffix).first(8)));
    if (Status kept = WritePrivateFile(beside, *content, IfPresent::kKeep); !kept) return kept;
  }
  fs::remove(from, error);  // One that is read-only stays, and does no harm.
  return {};
}

// `from` is a file, a folder, a symbolic link or nothing.
Status MoveState(const fs::path& from, const fs::path& to, IfDifferent if_different) {
  std::error_code error;
  // Whoever made a link chose where the content lives, so it stays there.
  if (const fs::path target = fs::read_symlink(from, error); !error && !fs::exists(to, error)) {
    if (Status made = MakePrivateFolder(to.parent_path()); !made) return made;
    // By a path that does not lead through the home folder, which may be deleted.
    const fs::path lasting =
        target.is_absolute() ? target : fs::canonical(from.parent_path(), error) / target;
    fs::create_symlink(lasting.lexically_normal(), to, error);
    if (error && error != std::errc::file_exists) {
      return Fail(ErrorCode::kIo, fmt::format("cannot write {}: {}", to.string(), error.message()));
    }
  }
  if (!fs::exists(from, error) || fs::equivalent(from, to, error)) return {};
  if (!fs::is_directory(from, error)) return MoveStateFile(from, to, if_different);
  const Result<std::vector<fs::path>> entries = ListFolder(from);
  if (!entries) return Fail(entries.error());
  for (const fs::path& entry : *entries) {
    if (Status moved = MoveState(entry, to / entry.filename(), if_different); !moved) return moved;
  }
  fs::remove(from, error);
  return {};
}

}  // namespace

Result<fs::path> HomeDirectory() {
  for (const auto& [variable, below] :
       {std::pair{"KVKEEP_HOME", ""}, {"XDG_CACHE_HOME", "kvkeep"}, {"HOME", ".cache/kvkeep"}}) {
    if (const std::optional<fs::path> folder = FolderOf(variable, below)) return *folder;
  }
  return Fail(ErrorCode::kUnavailable, "neither KVKEEP_HOME nor HOME is set");
}

Result<fs::path> OpenStateDirectory() {
  Result<fs::path> home = HomeDirectory();
  std::optional<fs::path> state = FolderOf("XDG_STATE_HOME", "kvkeep");
  // XDG's specification has a relative path ignored.
  if (!state || state->is_relative()) state = FolderOf("HOME", ".local/state/kvkeep");
  if (!state || FolderOf("KVKEEP_HOME", "")) return home;
  if (!home) return *state;

  // Of two keys the state folder's is in use. The other may still open some store, so it stays.
  for (const auto& [name, if_different] : {std::pair{kErasuresFolder, IfDifferent::kMoveBeside},
                                           {kCacheKeyFile, IfDifferent::kLeave}}) {
    if (const Status moved = MoveState(*home / name, *state / name, if_different); !moved) {
      return Fail(ErrorCode::kIo,
                  fmt::format("cannot move {} to {} ({}); set XDG_STATE_HOME to a folder that is "
                              "writable and kept, or KVKEEP_HOME to where it is now",
                              (*home / name).string(), state->string(), moved.error().message));
    }
  }
  return *state;
}

}  // namespace kvkeep
