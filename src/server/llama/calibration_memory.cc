#include "server/llama/calibration_memory.h"

#include <filesystem>
#include <optional>

#include "lib/attention/calibration_text.h"
#include "lib/base/digest.h"
#include "lib/base/files.h"
#include "lib/base/home.h"

namespace kvkeep {
namespace {

// Raise this when the same text would give other constants.
constexpr int64_t kCalibrationVersion = 1;
constexpr size_t kMaxCalibrationBytes = size_t{256} << 20;

// A file is this line, then the constants.
std::string ChecksumLine(const std::string& name, std::string_view constants) {
  return ToHex(Hasher().Add("name", name).Add("constants", constants).Finish()) + "\n";
}

std::optional<std::string> RecallConstants(const std::filesystem::path& file) {
  const std::string content = ReadSmallFile(file, kMaxCalibrationBytes).value_or("");
  std::string constants = content.substr(content.find('\n') + 1);
  if (!content.starts_with(ChecksumLine(file.filename(), constants))) return std::nullopt;
  return constants;
}

}  // namespace

Result<std::string> CalibrationMemory::Get(const ModelInfo& info,
                                           const std::function<Result<std::string>()>& calibrate) {
  const std::string name = ToHex(Hasher()
                                     .Add("version", kCalibrationVersion)
                                     .Add("text", kCalibrationText)
                                     .Add("model", info.identity)
                                     .Add("numerics", info.numerics_id)
                                     .Finish());
  if (const auto known = constants_.find(name); known != constants_.end()) return known->second;
  const Result<std::filesystem::path> file = HomeDirectory().map(
      [&](const std::filesystem::path& home) { return home / "calibrations" / name; });
  if (const auto recalled = file ? RecallConstants(*file) : std::nullopt) {
    return constants_[name] = *recalled;
  }
  return calibrate().map([&](const std::string& constants) {
    if (file) {
      std::ignore =
          WritePrivateFile(*file, ChecksumLine(name, constants) + constants, IfPresent::kReplace);
    }
    return constants_[name] = constants;
  });
}

}  // namespace kvkeep
