#include "tools/pull/pull.h"

#include <fmt/format.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>

#include "lib/base/home.h"
#include "lib/json/json.h"
#include "server/chat/python_process.h"
#include "server/llama/gguf_file.h"
#include "tools/report/table.h"
#include "tools/report/text.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

Result<fs::path> CheckedGguf(const fs::path& path) {
  if (!std::ifstream(path)) {
    const std::string cause = std::system_category().message(errno);
    return Fail(ErrorCode::kIo, fmt::format("cannot open {}: {}", path.string(), cause));
  }
  if (!HasGgufMagic(path)) {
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

// Starts one of python/kvkeep/_jobs/pull, and adds our folders to its `request`. If there is no
// Python, the error begins with `why`.
Result<std::unique_ptr<PythonProcess>> StartHubJob(const char* module, std::string_view why,
                                                   Json& request) {
  const Result<fs::path> home = HomeDirectory();
  if (!home) return Fail(home.error());
  const Result<fs::path> state = FindStateDirectory();
  if (!state) return Fail(state.error());
  request.update({{"home", home->string()}, {"state", state->string()}});
  auto job = PythonProcess::Start(module);
  if (!job) job.error().message = fmt::format("{} needs Python: {}", why, job.error().message);
  return job;
}

Result<fs::path> PullWithPython(const std::string& name, bool update) {
  Json request = {{"name", name}, {"update", update}};
  const auto job = StartHubJob("pull.job", name + " is not a GGUF file, and so", request);
  if (!job) return Fail(job.error());
  Result<Json> reply = (*job)->Call(request);
  // The job converts, but the quantiser is llama.cpp's, which only this process links.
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

Result<Json> CallHubJob(const char* module, std::string_view why, Json request) {
  return StartHubJob(module, why, request).and_then([&](const auto& job) {
    return job->Call(request);
  });
}

}  // namespace

Result<fs::path> PullModel(const std::string& name) {
  return FindModelFile(name, /*update=*/false);
}

Result<fs::path> UpdateModel(const std::string& name) {
  return FindModelFile(name, /*update=*/true);
}

Result<fs::path> PullConfig(const std::string& name) {
  return CallHubJob("pull.config_job", name + " is not a path here, and the hub", {{"name", name}})
      .map([](const Json& reply) { return fs::path(reply.value("path", "")); });
}

Result<std::string> ListModels() {
  return CallHubJob("pull.list_job", "kvkeep list", Json::object()).map([](const Json& reply) {
    report::Table table{.is_numeric = false};
    reply.at("header").get_to(table.header);
    reply.at("rows").get_to(table.rows);
    return report::RenderText(table);
  });
}

Result<std::string> RemoveModels(const std::vector<std::string>& names) {
  return CallHubJob("pull.remove_job", "kvkeep rm", {{"names", names}}).map([](const Json& reply) {
    std::string text;
    for (const Json& line : reply.at("lines")) {
      text += report::Printable(line.get<std::string>()) + '\n';
    }
    return text;
  });
}

bool HasGgufMagic(const fs::path& path) {
  std::array<char, 4> magic = {};
  std::ifstream(path, std::ios::binary).read(magic.data(), magic.size());
  return std::string_view(magic.data(), magic.size()) == "GGUF";
}

}  // namespace kvkeep
