#include "tools/pull/pull.h"

#include <fmt/format.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>

#include "lib/base/home.h"
#include "lib/json/json.h"
#include "server/chat/python_process.h"
#include "server/llama/gguf_file.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

Result<fs::path> CheckedGguf(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    const std::string cause = std::system_category().message(errno);
    return Fail(ErrorCode::kIo, fmt::format("cannot open {}: {}", path.string(), cause));
  }
  std::array<char, 4> magic = {};
  file.read(magic.data(), magic.size());
  if (std::string_view(magic.data(), magic.size()) != "GGUF") {
    return Fail(ErrorCode::kInvalidArgument,
                path.string() + " is not a GGUF file (for a checkpoint, name its folder)");
  }
  return fs::absolute(path);
}

Json AnswerQuantize(const Json& job) {
  fmt::print(stderr, "Quantising\n");
  const Status done =
      Quantize(job.value("source", ""), job.value("destination", ""), job.value("file_type", -1));
  return done ? Json::object() : Json{{"error", done.error().message}};
}

// The other half of the exchange is python/kvkeep/_jobs/pull/job.py.
Result<fs::path> PullWithPython(const std::string& name, bool update) {
  const Result<fs::path> home = HomeDirectory();
  if (!home) return Fail(home.error());
  const Result<fs::path> state = FindStateDirectory();
  if (!state) return Fail(state.error());
  const auto job = PythonProcess::Start("pull.job");
  if (!job) {
    return Fail(job.error().code, fmt::format("{} is not a GGUF file, and so needs Python: {}",
                                              name, job.error().message));
  }
  Result<Json> reply = (*job)->Call(
      {{"name", name}, {"home", home->string()}, {"state", state->string()}, {"update", update}});
  if (reply && reply->contains("quantize")) {
    reply = (*job)->Call(AnswerQuantize(reply->at("quantize")));
  }
  if (!reply) return Fail(reply.error());
  return CheckedGguf(reply->value("path", ""));
}

Result<fs::path> FindModelFile(const std::string& name, bool update) {
  std::error_code ignored;
  const fs::file_status status = fs::status(name, ignored);
  // `owner/name:file.gguf` is not a path.
  const bool is_mistyped_file =
      !fs::exists(status) && name.ends_with(".gguf") && name.find(':') == std::string::npos;
  return fs::is_regular_file(status) || is_mistyped_file ? CheckedGguf(name)
                                                         : PullWithPython(name, update);
}

}  // namespace

Result<fs::path> PullModel(const std::string& name) {
  return FindModelFile(name, /*update=*/false);
}

Result<fs::path> UpdateModel(const std::string& name) {
  return FindModelFile(name, /*update=*/true);
}

}  // namespace kvkeep
