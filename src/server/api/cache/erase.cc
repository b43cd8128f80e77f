// DELETE /v1/cache and POST /reset_prefix_cache
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"
#include "server/api/cache/cache_routes.h"
#include "server/generation/response_cache.h"
#include "server/text/word_memos.h"

namespace kvkeep {
namespace {

// The body is optional, and strict: a slip must not erase the wrong tenant.
Result<std::string> TenantToErase(const Call& call) {
  if (!call.request.query.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "This takes no query. An admin names a tenant in the body: {\"tenant\": NAME}.");
  }
  if (call.request.body.empty()) return call.tenant.name;
  const Result<Json> document = ParseJson(call.request.body);
  if (!document) return Fail(document.error());
  const Field body(*document);
  body.RejectOtherKeys({"tenant"});
  std::string name = body["tenant"].String(4096).value_or(call.tenant.name);
  return body.status().map([&] { return std::move(name); });
}

// Replies and tokenised words are derived from prompts, so they go with the blocks.
void EraseOutsideEngine(const ServedModel& model, const std::string& tenant) {
  if (model.response_cache != nullptr) model.response_cache->Erase(tenant);
  if (model.word_memos != nullptr) model.word_memos->Erase(tenant);
}

HttpResponse ErasureResponse(const std::string& tenant, const ErasureReport& report) {
  HttpResponse response = JsonResponse({{"object", "cache.erasure"},
                                        {"tenant", tenant},
                                        {"erased", report.erased_tiers},
                                        {"pending", report.pending_tiers}});
  if (!report.pending_tiers.empty()) response.status = 202;
  return response;
}

void EraseEveryTenant(const ServedModel& model, const Responder& responder) {
  for (const Tenant& tenant : model.tenants.all()) EraseOutsideEngine(model, tenant.name);
  model.engine.EraseAll([responder](const ErasureReport& report) {
    responder.Send(JsonResponse(
        {{"success", report.pending_tiers.empty()}, {"pending", report.pending_tiers}}));
  });
}

}  // namespace

// An admin may name any tenant, since one that has left is no longer in the file.
Status ServeEraseCache(const ServedModel& model, const Call& call) {
  const Result<std::string> tenant = TenantToErase(call);
  if (!tenant) return Fail(tenant.error());
  if (*tenant != call.tenant.name && !call.tenant.admin) {
    call.responder.Send(AdminOnlyResponse());
  } else {
    spdlog::info("Erasing the cache of {:?}", *tenant);
    EraseOutsideEngine(model, *tenant);
    model.engine.Erase(*tenant, [name = *tenant, responder = call.responder](const auto& report) {
      responder.Send(ErasureResponse(name, report));
    });
  }
  return {};
}

Status ServeResetPrefixCache(const ServedModel& model, const Call& call) {
  const std::string external = ToLower(call.request.Parameter("reset_external"));
  if (external == "true" || external == "1") {
    EraseEveryTenant(model, call.responder);
  } else if (external.empty() || external == "false" || external == "0") {
    if (model.response_cache != nullptr) model.response_cache->Clear();
    if (model.word_memos != nullptr) model.word_memos->Clear();
    model.engine.ResetPrefixCache(
        [responder = call.responder] { responder.Send(JsonResponse({{"success", true}})); });
  } else {
    return Fail(ErrorCode::kInvalidArgument, "'reset_external' must be true or false.",
                "reset_external");
  }
  return {};
}

}  // namespace kvkeep
