#include "server/generation/submission.h"

#include <algorithm>
#include <utility>

#include "server/text/resume_points.h"

namespace kvkeep {
namespace {

// Otherwise every block of a prompt stays, and a later prompt can hit up to any of them.
bool DropsBlocks(const Engine& engine, const ContextBound& bound) {
  return bound.drops() ||
         std::ranges::any_of(engine.layout().groups(),
                             [](const LayerGroup& group) { return group.span != AttentionSpan{}; });
}

}  // namespace

Submission::Submission(const ServedModel& model, const Tenant& tenant, TokenizedRequest request,
                       std::optional<Instant> received_at)
    : model_(model), tenant_(tenant.name), request_(std::move(request)), received_at_(received_at) {
  const EngineOptions& engine = model.engine.options();
  GenerationOptions& options = request_.options;
  options.priority = std::max(options.priority, tenant.min_priority);
  // Nobody waits for a token of a prompt that is only warmed, so it is background work.
  if (options.only_warms()) options.priority = std::max(options.priority, 1);
  if (!engine.admission.enable_priorities) options.priority = 0;
  options.context_bound = options.context_bound.value_or(engine.context_bound);
}

Submission::Submission(const ServedModel& model, const Call& call, TokenizedRequest request)
    : Submission(model, call.tenant, std::move(request), call.request.received_at) {}

Request Submission::TakePrompt(size_t index) {
  const GenerationOptions& options = request_.options;
  Request made{.prompt = std::move(request_.prompts[index]),
               .max_tokens = std::max(options.max_tokens, 1),  // The least that the engine takes.
               .priority = options.priority,
               .received_at = received_at_,
               .tenant = tenant_,
               .cache_salt = options.cache_salt,
               .context_bound = options.context_bound,
               .retention = request_.delivery.retention};
  if (model_.engine.layout().has_state()) {
    made.resume_points = request_.delivery.resume_points;
  } else if (DropsBlocks(model_.engine, *options.context_bound)) {
    made.resume_points =
        FindResumePoints(model_.vocabulary, made.prompt, request_.delivery.system_text);
  }
  return made;
}

}  // namespace kvkeep
