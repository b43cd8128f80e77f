#include "server/api/cache/cache_warm.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/endpoints.h"
#include "server/api/request_prompts.h"
#include "server/generation/generation.h"
#include "server/generation/reply_format.h"
#include "server/http/responses.h"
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
Result<Request> WarmRequest(const ServedModel& model, const std::string& tenant,
                            GenerationRequest read) {
  const EngineOptions& options = model.engine.options();
  if (!options.enable_prefix_caching) {
    return Fail(ErrorCode::kInvalidArgument, "Nothing can be warmed: prefix caching is off.");
  }
  std::vector<int32_t> resume_points = ResumePointsFor(model, read, read.prompts.front());
  return Request{.prompt = std::move(read.prompts.front()),
                 .max_tokens = 1,
                 .priority = options.admission.enable_priorities ? std::max(read.priority, 1) : 0,
                 .tenant = tenant,
                 .cache_salt = read.cache_salt,
                 .context_bound = read.context_bound,
                 .resume_points = std::move(resume_points),
                 .retention = read.retention};
}

HttpResponse WarmingResponse(const Outcome& outcome) {
  if (!IsComplete(outcome.reason)) return FailureResponse(outcome);
  return JsonResponse({{"object", "cache.warming"},
                       {"prompt_tokens", outcome.prompt_tokens},
                       {"cached_tokens", outcome.cached_tokens},
                       {"retained_tokens", outcome.retained_tokens}});
}

std::string ReadWarmTenant(const Tenants& tenants, const Field& field) {
  const std::vector<Tenant>& all = tenants.all();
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

Status Warm(const ServedModel& model, const Call& call, GenerationRequest request,
            std::function<HttpResponse(const Outcome&)> answer) {
  request.priority = std::max(request.priority, call.tenant.min_priority);
  Result<Request> made = WarmRequest(model, call.tenant.name, std::move(request));
  if (!made) return Fail(made.error());
  made->received_at = call.request.received_at;
  made->decoder = std::make_unique<PromptOnlyDecoder>(
      [responder = call.responder, answer = std::move(answer)](const Outcome& outcome) {
        responder.Send(answer(outcome));
      });
  return model.engine.Submit(std::move(*made)).map([&](RequestId id) {
    call.responder.OnAbandoned([&engine = model.engine, id] { engine.Cancel(id); });
  });
}

Status ServeWarm(const ServedModel& model, const Call& call, const Field& body) {
  Result<GenerationRequest> read = ReadOnePrompt(body, PromptsFor(model, call, body));
  if (!read) return Fail(read.error());
  return Warm(model, call, std::move(*read), WarmingResponse);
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
    const std::string tenant = ReadWarmTenant(model.tenants, body["tenant"]);
    Result<Request> request =
        ReadOnePrompt(body, PromptsFor(model, tenant, body)).and_then([&](GenerationRequest read) {
          return WarmRequest(model, tenant, std::move(read));
        });
    if (!request) return Fail(AtLine(run->path, line, request.error()));
    run->waiting.emplace_back(line, std::move(*request));
  }
  WarmNext(run);
  return {};
}

}  // namespace kvkeep
