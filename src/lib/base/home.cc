#include "lib/base/home.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "lib/base/digest.h"
#include "lib/base/files.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxStateFileBytes = size_t{1} << 20;

enum class IfDifferent { kLeave, kCopyBeside };

std::optional<fs::path> FolderOf(const char* variable, const char* below) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return fs::path(value) / below;
}

std::optional<fs::path> ChosenStateFolder() {
  const std::optional<fs::path> chosen = FolderOf("XDG_STATE_HOME", "kvkeep");
  // XDG's specification has a relative path ignored.
  return chosen && chosen->is_absolute() ? chosen : std::nullopt;
}

std::optional<fs::path> PreferredStateFolder() {
  if (std::optional<fs::path> chosen = ChosenStateFolder()) return chosen;
  if (std::optional<fs::path> home = FolderOf("KVKEEP_HOME", "")) return home;
  return FolderOf("HOME", ".local/state/kvkeep");
}

// Whether it holds something, or could be made to.
bool IsUsableFolder(fs::path folder) {
  std::error_code error;
  if (fs::is_directory(folder, error) && !fs::is_empty(folder, error)) return true;
  folder = fs::absolute(folder, error);
  while (folder.has_relative_path() && !fs::exists(folder, error)) folder = folder.parent_path();
  return fs::is_directory(folder, error) && access(folder.c_str(), W_OK) == 0;
}

Status CopyStateFile(const fs::path& from, const fs::path& to, IfDifferent if_different) {
  const Result<std::string> content = ReadSmallFile(from, kMaxStateFileBytes);
  if (!content) return Fail(content.error());
  if (ReadSmallFile(to, kMaxStateFileBytes) == *content) return {};
  Status written = WritePrivateFile(to, *content, IfPresent::kKeep);
  if (!written || if_different == IfDifferent::kLeave ||
      ReadSmallFile(to, kMaxStateFileBytes) == *content) {
    return written;
  }
  const Digest suffix = Hasher().Add("content", *content).Finish();
  const std::string beside = fmt::format("{}-{}", to.string(), ToHex(std::span(suffix).first(8)));
  return WritePrivateFile(beside, *content, IfPresent::kKeep);
}

// `from` is a file, a folder, a symbolic link or nothing.
Status CopyState(const fs::path& from, const fs::path& to, IfDifferent if_different) {
  std::error_code error;
  if (!fs::exists(from, error) || fs::equivalent(from, to, error)) return {};
  // Whoever made a link chose where the content lives, so it stays there.
  if (const fs::path target = fs::read_symlink(from, error); !error && !fs::exists(to, error)) {
    if (Status made = MakePrivateFolder(to.parent_path()); !made) return made;
    // By a path that does not lead through the home folder, which may be deleted.
    const fs::path lasting =
        target.is_absolute() ? target : fs::canonical(from.parent_path(), error) / target;
    fs::create_symlink(lasting.lexically_normal(), to, error);
    if (!error) return {};
    return Fail(ErrorCode::kIo, fmt::format("cannot write {}: {}", to.string(), error.message()));
  }
  if (!fs::is_directory(from, error)) return CopyStateFile(from, to, if_different);
  const Result<std::vector<fs::path>> entries = ListFolder(from);
  if (!entries) return Fail(entries.error());
  Status status = MakePrivateFolder(to);
  for (const fs::path& entry : *entries) {
    if (status) status = CopyState(entry, to / entry.filename(), if_different);
  }
  return status;
}

// False if `from` stays as it is. One that is read-only does, and does no harm.
bool ReplaceWithLink(const fs::path& from, const fs::path& to) {
  std::error_code error;
  if (fs::is_symlink(from, error)) return false;
  if (fs::is_directory(from, error)) fs::remove_all(from, error);
  // By a rename, so that a process that reads the key meanwhile finds it.
  const fs::path draft = from.string() + ".link";
  fs::remove(draft, error);
  fs::create_symlink(fs::absolute(to, error), draft, error);
  if (!error) fs::rename(draft, from, error);
  return !error;
}

}  // namespace

Result<fs::path> HomeDirectory() {
  for (const auto& [variable, below] :
       {std::pair{"KVKEEP_HOME", ""}, {"XDG_CACHE_HOME", "kvkeep"}, {"HOME", ".cache/kvkeep"}}) {
    if (const std::optional<fs::path> folder = FolderOf(variable, below)) return *folder;
  }
  return Fail(ErrorCode::kUnavailable, "neither KVKEEP_HOME nor HOME is set");
}

Result<fs::path> FindStateDirectory() {
  Result<fs::path> home = HomeDirectory();
  const std::optional<fs::path> state = PreferredStateFolder();
  if (!state || (home && !IsUsableFolder(*state))) return home;
  // A cache folder that was placed by hand may be the only one that is kept, as in a container.
  std::error_code absent;
  if (home && !ChosenStateFolder() && FolderOf("XDG_CACHE_HOME", "") &&
      (fs::exists(*home / kCacheKeyFile, absent) || fs::exists(*home / kErasuresFolder, absent))) {
    return home;
  }
  return *state;
}

Result<fs::path> OpenStateDirectory(const std::function<void(std::string_view)>& notify) {
  Result<fs::path> state = FindStateDirectory();
  const Result<fs::path> home = HomeDirectory();
  const std::optional<fs::path> preferred = PreferredStateFolder();
  if (!home || !preferred) return state;
  const bool home_stands_in = *state != *preferred;
  if (home_stands_in && ChosenStateFolder()) {
    notify(fmt::format("{} cannot be written, so the state folder is {}.", preferred->string(),
                       state->string()));
  }
  for (const auto& entry : {std::pair{kErasuresFolder, IfDifferent::kCopyBeside},
                            {kCacheKeyFile, IfDifferent::kLeave}}) {
    const fs::path from = *home / entry.first;
    const fs::path to = *preferred / entry.first;
    const IfDifferent if_different = entry.second;
    std::error_code error;
    const auto is_done = [&] {
      return !fs::exists(from, error) || fs::equivalent(from, to, error);
    };
    // Of two keys, each opens its own stores, so both stay.
    const auto is_another_key = [&] {
      return if_different == IfDifferent::kLeave && fs::exists(to, error) &&
             ReadSmallFile(from, kMaxStateFileBytes) !=
                 ReadSmallFile(to, kMaxStateFileBytes).value_or("");
    };
    if (is_done() || is_another_key()) continue;
    const Status moved = WithFileLock(*preferred / ".lock", [&] {
      if (is_done()) return Status();
      return CopyState(from, to, if_different).map([&] {
        if (home_stands_in || is_another_key() || !ReplaceWithLink(from, to)) return;
        notify(fmt::format("Moved {} to {}, and left a link.", from.string(), to.string()));
      });
    });
    // Where the home folder stands in, the copy is only for the day that it is deleted.
    if (!moved && !home_stands_in) {
      return Fail(ErrorCode::kIo,
                  fmt::format("cannot move {} to {} ({}); set XDG_STATE_HOME to a folder that is "
                              "writable and kept",
                              from.string(), state->string(), moved.error().message));
    }
  }
  return state;
}

fs::path DefaultCacheKeyFile(const fs::path& state) {
  const fs::path own = HomeDirectory().value_or(state) / kCacheKeyFile;
  std::error_code absent;
  return fs::exists(own, absent) ? own : state / kCacheKeyFile;
}

}  // namespace kvkeep
