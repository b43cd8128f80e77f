// Computes prompts ahead of need, as background work: POST /v1/cache/warm, and a file of the same.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "server/api/request_file.h"
#include "server/generation/generation_request.h"
#include "server/generation/served_model.h"
#include "server/http/access.h"

namespace kvkeep {

// Computes the request's one prompt, and answers the call with what `answer` makes of the outcome.
Status Warm(const ServedModel& model, const Call& call, GenerationRequest request,
            std::function<HttpResponse(const Outcome&)> answer);

struct WarmFile {
  std::filesystem::path path;
  std::vector<FiledRequest> requests;
};

Result<WarmFile> ReadWarmFile(const std::filesystem::path& path);

// Checks every request, and then has the engine compute them one after another. It does not wait.
// A request names its `tenant`, unless there is only one.
Status StartWarming(const ServedModel& model, WarmFile file);

}  // namespace kvkeep
