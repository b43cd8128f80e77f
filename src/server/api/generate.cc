#include "server/api/generate.h"

#include <utility>

#include "server/api/cache/cache_routes.h"
#include "server/generation/generation.h"
#include "server/generation/prompt.h"

namespace kvkeep {

Status Generate(const ServedModel& model, const Call& call, const PromptBuilder& prompts,
                ApiRequest request, const MakeReplyFormat& make_format) {
  Result<TokenizedRequest> tokenized = MakePrompt(std::move(request), prompts);
  if (!tokenized) return Fail(tokenized.error());
  Submission submission(model, call, std::move(*tokenized));
  if (submission.request().options.only_warms()) {
    return WarmAndReply(model, call, std::move(submission), make_format);
  }
  Answer(model, call, std::move(submission), make_format);
  return {};
}

}  // namespace kvkeep
