#include "server/generation/reply_writer.h"

#include <chrono>
#include <utility>

#include "server/monitor/request_log.h"
#include "server/monitor/request_metrics.h"

namespace kvkeep {
namespace {

using CacheUse = ReplyWriter::CacheUse;

HttpHeaders HeadersFor(CacheUse use) {
  if (use == CacheUse::kOff) return {};
  if (use == CacheUse::kBypass) return {{"X-Response-Cache", "bypass"}};
  return {{"X-Response-Cache", use == CacheUse::kHit ? "hit" : "miss"}};
}

}  // namespace

ReplyWriter::ReplyWriter(const ServedModel& model, const GenerationRequest& request,
                         const MakeReplyFormat& make_format, const Call& call, CacheUse cache_use)
    : model_(model),
      format_(make_format(model, request)),
      responder_(call.responder),
      received_at_(call.request.received_at),
      replies_per_prompt_(request.replies_per_prompt),
      stream_(request.stream),
      headers_(HeadersFor(cache_use)),
      choices_(request.num_choices()),
      last_token_after_(request.num_choices()),
      record_{.id = format_->id(),
              .route = call.request.path,
              .tenant = call.tenant.name,
              .priority = request.priority,
              .from_response_cache = cache_use == CacheUse::kHit} {
  for (const std::vector<Token>& prompt : request.prompts)
    record_.prompt_tokens += std::ssize(prompt);
}

void ReplyWriter::Open() {
  record_.admitted_after = Elapsed();
  if (stream_) responder_.BeginEvents(headers_);
}

void ReplyWriter::Deliver(size_t choice, ReplyPart part) {
  if (ended_) return;
  const bool first = !last_token_after_[choice];
  if (first || !part.outcome) TimeToken(choice);
  if (part.outcome) Count(choice, *part.outcome);
  if (stream_) {
    if (record_.from_response_cache) part.cached_tokens = record_.prompt_tokens;
    responder_.Relay(format_->Events(choice, part, first));
    choices_[choice].outcome = std::move(part.outcome);
  } else {
    choices_[choice].Append(std::move(part));
  }
  if (record_.reasons.size() == choices_.size()) SendEnd();
}

void ReplyWriter::Fail(const Outcome& outcome) {
  if (ended_) return;
  record_.reasons = {outcome.reason};
  Record();
  HttpResponse response = format_->Failure(FailureResponse(outcome));
  if (!stream_ || !record_.admitted_after) return responder_.Send(std::move(response));
  EndStream(format_->FailureEvents(response));
}

Seconds ReplyWriter::Elapsed() const { return std::chrono::steady_clock::now() - received_at_; }

void ReplyWriter::TimeToken(size_t choice) {
  const Seconds now = Elapsed();
  const std::optional<Seconds> last = std::exchange(last_token_after_[choice], now);
  ++record_.completion_tokens;
  if (last && !record_.from_response_cache) model_.metrics.ObserveTokenGap(now - *last);
  if (record_.first_token_after) return;
  record_.first_token_after = now;
  model_.metrics.ObserveFirstToken(now, record_.priority > 0);
}

// Also makes the outcome this client's own: a prompt counts once, and a shared reply cost it
// nothing.
void ReplyWriter::Count(size_t choice, Outcome& outcome) {
  if (choice % replies_per_prompt_ != 0) {
    outcome.prompt_tokens = outcome.cached_tokens = 0;
    outcome.restored_tokens.clear();
  }
  if (record_.from_response_cache) {
    outcome = {.reason = outcome.reason,
               .prompt_tokens = outcome.prompt_tokens,
               .cached_tokens = outcome.prompt_tokens,
               .completion_tokens = outcome.completion_tokens,
               .dropped_tokens = outcome.dropped_tokens};
  }
  if (model_.log != nullptr && outcome.prompt_tokens > 0 && !record_.from_response_cache &&
      model_.engine.options().enable_prefix_caching) {
    record_.prompts.push_back(
        {outcome.prompt_tokens, outcome.completion_tokens, std::move(outcome.block_ids)});
  }
  record_.reasons.push_back(outcome.reason);
  record_.cached_tokens += outcome.cached_tokens;
  record_.preemptions += outcome.preemptions;
  for (const auto& [tier, tokens] : outcome.restored_tokens)
    record_.restored_tokens[tier] += tokens;
}

void ReplyWriter::SendEnd() {
  // So far it has counted parts, which is right only for a request that is cut short.
  record_.completion_tokens = 0;
  for (const ReplyPart& choice : choices_)
    record_.completion_tokens += choice.outcome->completion_tokens;
  Record();
  if (stream_) return EndStream(format_->LastEvents(choices_));
  responder_.SendFromWorker([format = format_, choices = std::move(choices_), headers = headers_] {
    HttpResponse response = format->Whole(choices);
    response.headers = headers;
    return response;
  });
}

void ReplyWriter::EndStream(std::string events) const {
  responder_.Relay(std::move(events));
  responder_.EndEvents();
}

// Before the last bytes, so that a client that has its answer finds it in the metrics.
void ReplyWriter::Record() {
  ended_ = true;
  record_.ended_after = Elapsed();
  model_.metrics.ObserveEnd(record_);
  if (model_.log != nullptr) model_.log->Write(record_);
}

}  // namespace kvkeep
