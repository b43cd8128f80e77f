#include "cli/output.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

Status CannotWrite(const fs::path& path, int error) {
  return Fail(ErrorCode::kIo, fmt::format("cannot write {}: {}", path.string(),
                                          std::system_category().message(error)));
}

}  // namespace

Status Print(std::string_view text) {
  if (std::cout << text << std::flush) return {};
  return Fail(ErrorCode::kIo, "cannot write to standard output");
}

Status CheckWritable(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return CannotWrite(path, EISDIR);
  // Not by opening it, which would end the input of whoever reads a named pipe.
  if (fs::exists(path, ignored)) {
    return access(path.c_str(), W_OK) == 0 ? Status() : CannotWrite(path, errno);
  }
  // Only making it tells. If the path is a dangling link, its target is what was made.
  if (!std::ofstream(path, std::ios::app)) return CannotWrite(path, errno);
  fs::remove(fs::canonical(path, ignored), ignored);
  return {};
}

Status CheckHtmlFile(const fs::path& path, std::initializer_list<fs::path> inputs,
                     std::string_view inputs_name) {
  if (path.empty()) return {};
  for (const fs::path& input : inputs) {
    if (std::error_code absent; fs::equivalent(path, input, absent)) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("--html would overwrite {}", inputs_name));
    }
  }
  return CheckWritable(path);
}

Status WriteOutput(const fs::path& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  file << text;
  file.close();
  return file ? Status() : CannotWrite(path, errno);
}

}  // namespace kvkeep
