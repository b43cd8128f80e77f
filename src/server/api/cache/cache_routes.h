// kvkeep's own routes, which act on the cache. They run on a worker.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "server/api/any_request.h"
#include "server/generation/reply.h"
#include "server/generation/submission.h"

namespace kvkeep {

Status ServeExplain(const ServedModel& model, const Call& call, const Field& body);
Status ServeWarm(const ServedModel& model, const Call& call, const Field& body);
Status ServeEraseCache(const ServedModel& model, const std::string& tenant,
                       const Responder& responder);
Status ServeResetPrefixCache(const ServedModel& model, const Call& call);

// For a request of an API's that asks for no tokens. It warms the prompt, and the reply has no
// content and has reached its limit.
Status WarmAndReply(const ServedModel& model, const Call& call, Submission submission,
                    const MakeReplyFormat& make_format);

struct WarmFile {
  std::filesystem::path path;
  std::vector<FiledRequest> requests;
};

Result<WarmFile> ReadWarmFile(const std::filesystem::path& path);

// Checks every request, and then has the engine compute them one after another. It does not wait.
// A request names its `tenant`, unless there is only one.
Status StartWarming(const ServedModel& model, WarmFile file);

}  // namespace kvkeep
