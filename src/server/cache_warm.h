// Computes prompts ahead of need, as background work: POST /v1/cache/warm, and a file of the same.
#pragma once

#include <filesystem>
#include <vector>

#include "server/request_file.h"
#include "server/served_model.h"

namespace kvkeep {

struct WarmFile {
  std::filesystem::path path;
  std::vector<FiledRequest> requests;
};

Result<WarmFile> ReadWarmFile(const std::filesystem::path& path);

// Checks every request, and then has the engine compute them one after another. It does not wait.
// A request names its `tenant`, unless there is only one.
Status StartWarming(const ServedModel& model, WarmFile file);

}  // namespace kvkeep
