// DELETE /v1/cache and POST /reset_prefix_cache
#include <chrono>
#include <nlohmann/json.hpp>

#include "server/api/cache/cache_routes.h"
#include "server/generation/response_cache.h"
#include "server/generation/response_store.h"
#include "server/http/erasure.h"
#include "server/text/word_memos.h"

namespace kvkeep {
namespace {

void EraseStoredResponses(const ServedModel& model, const std::string& tenant) {
  if (model.response_store == nullptr) return;
  model.response_store->Erase(tenant, std::chrono::steady_clock::now());
}

// Replies and tokenised words are derived from prompts, so they go with the blocks.
void EraseOutsideEngine(const ServedModel& model, const std::string& tenant) {
  if (model.response_cache != nullptr) model.response_cache->Erase(tenant);
  if (model.word_memos != nullptr) model.word_memos->Erase(tenant);
  EraseStoredResponses(model, tenant);
}

}  // namespace

Status ServeEraseCache(const ServedModel& model, const std::string& tenant,
                       const Responder& responder) {
  EraseOutsideEngine(model, tenant);
  model.engine.Erase(tenant, [tenant, responder](const ErasureReport& report) {
    responder.Send(ErasureResponse(tenant, report));
  });
  return {};
}

Status ServeResetPrefixCache(const ServedModel& model, const Call& call) {
  const Result<bool> erases_all = AsksToEraseAll(call.request);
  if (!erases_all) return Fail(erases_all.error());
  // Those of tenants that have left the file too.
  if (model.response_cache != nullptr) model.response_cache->Clear();
  if (model.word_memos != nullptr) model.word_memos->Clear();
  if (*erases_all) {
    for (const Tenant& tenant : model.tenants.all()) EraseOutsideEngine(model, tenant.name);
    model.engine.EraseAll([responder = call.responder](const ErasureReport& report) {
      responder.Send(EraseAllResponse(report));
    });
    return {};
  }
  for (const Tenant& tenant : model.tenants.all()) EraseStoredResponses(model, tenant.name);
  model.engine.ResetPrefixCache(
      [responder = call.responder] { responder.Send(JsonResponse({{"success", true}})); });
  return {};
}

}  // namespace kvkeep
