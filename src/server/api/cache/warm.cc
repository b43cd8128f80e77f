// Computes prompts ahead of need, as background work: POST /v1/cache/warm, and a file of the same.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/cache/cache_routes.h"
#include "server/api/shared_fields.h"
#include "server/monitor/request_record.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxWarmFileBytes = int64_t{64} << 20;

// Ends a request as soon as its prompt is computed.
class PromptOnlyDecoder final : public Decoder {
 public:
  explicit PromptOnlyDecoder(std::function<void(const Outcome&)> done) : done_(std::move(done)) {}

  Choice Next(std::span<const float> /*logits*/) override { return {.stop = true}; }
  void Finish(const Outcome& outcome) override { done_(outcome); }

 private:
  std::function<void(const Outcome&)> done_;
};

// It still lacks a decoder.
Result<Request> WarmRequest(const ServedModel& model, Submission submission) {
  if (model.engine.options().enable_prefix_caching) return submission.TakePrompt(0);
  return Fail(ErrorCode::kInvalidArgument, "Nothing can be warmed: prefix caching is off.");
}

// Answers the call with what `answer` makes of the outcome.
Status Warm(const ServedModel& model, const Call& call, Submission submission,
            std::function<HttpResponse(const Outcome&)> answer) {
  Result<Request> made = WarmRequest(model, std::move(submission));
  if (!made) return Fail(made.error());
  made->decoder = std::make_unique<PromptOnlyDecoder>(
      [responder = call.responder, answer = std::move(answer)](const Outcome& outcome) {
        responder.Send(answer(outcome));
      });
  return model.engine.Submit(std::move(*made)).map([&](RequestId id) {
    call.responder.OnAbandoned([&engine = model.engine, id] { engine.Cancel(id); });
  });
}

HttpResponse WarmingResponse(const Outcome& outcome) {
  if (!IsComplete(outcome.reason)) return FailureResponse(outcome);
  return JsonResponse({{"object", "cache.warming"},
                       {"prompt_tokens", outcome.prompt_tokens},
                       {"cached_tokens", outcome.cached_tokens},
                       {"retained_tokens", outcome.retained_tokens}});
}

std::string ReadWarmTenant(const Tenants& tenants, const Field& field) {
  const std::vector<Tenant> all = tenants.all();
  if (all.size() > 1) field.Required();
  std::string name = field.String().value_or(all.front().name);
  if (std::ranges::count(all, name, &Tenant::name) == 0) field.Reject("is not a tenant's name");
  return name;
}

// One request at a time, so that a long file neither fills the queue nor times out in it.
struct WarmingRun {
  Engine& engine;
  std::filesystem::path path;
  std::deque<std::pair<int64_t, Request>> waiting;  // With their lines.
  int64_t prompts = 0;
  int64_t tokens = 0;
  int64_t retained_tokens = 0;

  void Warn(int64_t line, std::string_view cause) const {
    spdlog::warn("{}, line {}, was not warmed: {}", path.string(), line, cause);
  }
};

void WarmNext(const std::shared_ptr<WarmingRun>& run) {
  while (!run->waiting.empty()) {
    const int64_t line = run->waiting.front().first;
    Request request = std::move(run->waiting.front().second);
    run->waiting.pop_front();
    request.decoder = std::make_unique<PromptOnlyDecoder>([run, line](const Outcome& outcome) {
      if (outcome.reason == FinishReason::kCancelled) return;  // The server is stopping.
      if (IsComplete(outcome.reason)) {
        ++run->prompts;
        run->tokens += outcome.prompt_tokens;
        run->retained_tokens += outcome.retained_tokens;
      } else {
        run->Warn(line, NameOf(outcome.reason));
      }
      WarmNext(run);
    });
    const Result<RequestId> id = run->engine.Submit(std::move(request));
    if (id) return;
    run->Warn(line, id.error().message);
  }
  spdlog::info("Warmed from {}: prompts: {}; tokens: {}; retained tokens: {}", run->path.string(),
               run->prompts, run->tokens, run->retained_tokens);
}

}  // namespace

Status ServeWarm(const ServedModel& model, const Call& call, const Field& body) {
  return ReadOnePrompt(body, PromptsFor(model, call, body), responses::StoredFor(model, call))
      .and_then([&](TokenizedRequest request) {
        return Warm(model, call, Submission(model, call, std::move(request)), WarmingResponse);
      });
}

Status WarmAndReply(const ServedModel& model, const Call& call, Submission submission,
                    const MakeReplyFormat& make_format) {
  const std::shared_ptr<const ReplyFormat> format = make_format(model, submission.request());
  return Warm(model, call, std::move(submission), [format](const Outcome& outcome) {
    if (!IsComplete(outcome.reason)) return format->Failure(FailureResponse(outcome));
    const ReplyPart reply{.outcome = Outcome{.reason = FinishReason::kLength,
                                             .cached_tokens = outcome.cached_tokens}};
    return format->Whole({&reply, 1});
  });
}

Result<WarmFile> ReadWarmFile(const std::filesystem::path& path) {
  return ReadRequestFile(path, kMaxWarmFileBytes).map([&](std::vector<FiledRequest> requests) {
    return WarmFile{path, std::move(requests)};
  });
}

Status StartWarming(const ServedModel& model, WarmFile file) {
  if (file.requests.empty()) return {};
  const auto run = std::make_shared<WarmingRun>(WarmingRun{model.engine, std::move(file.path)});
  for (const auto& [line, text] : file.requests) {
    const Json document = ParseJson(text).value();
    const Field body(document, "The request");
    // The file is the operator's, so it takes only the tenant's cache, and none of its limits.
    const Tenant tenant{.name = ReadWarmTenant(model.tenants, body["tenant"])};
    Result<Request> request =
        ReadOnePrompt(body, PromptsFor(model, tenant.name, body))
            .and_then([&](TokenizedRequest read) {
              return WarmRequest(model, Submission(model, tenant, std::move(read)));
            });
    if (!request) return Fail(AtLine(run->path, line, request.error()));
    run->waiting.emplace_back(line, std::move(*request));
  }
  WarmNext(run);
  return {};
}

}  // namespace kvkeep
