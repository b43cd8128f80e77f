#include "server/generation/reply.h"

#include <fmt/format.h>

#include <chrono>
#include <random>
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

HttpResponse FailureResponse(const Outcome& outcome) {
  const std::string_view code = NameOf(outcome.reason);
  switch (outcome.reason) {
    case FinishReason::kQueueFull:
      return ErrorResponse(429, "The server is overloaded: its queue has no room for this request.",
                           {}, code);
    case FinishReason::kQueueTimeout:
      return ErrorResponse(429, "The server is overloaded: the request waited too long.", {}, code);
    case FinishReason::kFailed:
      return ErrorResponse(500, "The model failed: " + outcome.error);
    default:
      return ErrorResponse(503, "The server is stopping.");
  }
}

std::string RandomId(std::string_view prefix) {
  thread_local std::random_device device;
  return fmt::format("{}{:08x}{:08x}{:08x}{:08x}", prefix, device(), device(), device(), device());
}

void AddDroppedTokens(std::span<const ReplyPart> choices, Json& usage) {
  if (!choices.front().outcome->dropped_tokens) return;
  int64_t dropped = 0;
  for (const ReplyPart& choice : choices) dropped += choice.outcome->dropped_tokens.value_or(0);
  usage["dropped_tokens"] = dropped;
}

ReplyWriter::ReplyWriter(const ServedModel& model, const Call& call,
                         const TokenizedRequest& request, std::unique_ptr<ReplyFormat> format,
                         CacheUse cache_use)
    : model_(model),
      format_(std::move(format)),
      responder_(call.responder),
      received_at_(call.request.received_at),
      replies_per_prompt_(request.options.replies_per_prompt),
      stream_(request.delivery.stream),
      headers_(HeadersFor(cache_use)),
      choices_(request.num_choices()),
      last_token_after_(request.num_choices()),
      record_{.id = format_->LoggedId(),
              .route = call.request.path,
              .tenant = call.tenant.name,
              .priority = request.options.priority,
              .from_response_cache = cache_use == CacheUse::kHit} {
  for (const auto& prompt : request.prompts) record_.prompt_tokens += std::ssize(prompt);
}

void ReplyWriter::Open() {
  record_.admitted_after = Elapsed();
  if (!record_.from_response_cache) {
    model_.metrics.ObserveAdmission(*record_.admitted_after, record_.priority > 0);
  }
  if (stream_) responder_.BeginEvents(headers_);
}

void ReplyWriter::Deliver(size_t choice, ReplyPart part) {
  if (ended_) return;
  const bool first = !last_token_after_[choice];
  // A last part has no token of its own, unless it is all that a choice is sent in.
  if (first || !(part.outcome || part.only_echoes)) TimeToken(choice);
  if (part.outcome) Count(choice, *part.outcome);
  if (choice == 0) record_.ends_in_call = part.ends_in_call;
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
  if (last && !record_.from_response_cache) {
    model_.metrics.ObserveTokenGap(now - *last, record_.priority > 0);
  }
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
  for (const auto& [tier, tokens] : outcome.restored_tokens) {
    record_.restored_tokens[tier] += tokens;
  }
}

void ReplyWriter::SendEnd() {
  // So far it has counted parts, which is right only for a request that is cut short.
  record_.completion_tokens = 0;
  for (const ReplyPart& choice : choices_) {
    record_.completion_tokens += choice.outcome->completion_tokens;
  }
  Record();
  if (stream_) return EndStream(format_->LastEvents(choices_));
  // A whole reply takes time to format, which here would be every other request's token gap.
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
  if (model_.log != nullptr) model_.log->Write(record_, model_.engine.layout());
}

}  // namespace kvkeep
