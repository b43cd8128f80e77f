// The routes that read and delete stored responses. Another tenant's is the same as none.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <iterator>
#include <utility>

#include "server/api/responses/items.h"
#include "server/api/responses/response_format.h"
#include "server/api/responses/responses.h"

namespace kvkeep::responses {
namespace {

constexpr std::string_view kStoredPath = "/v1/responses/";
constexpr std::string_view kItemsSuffix = "/input_items";
constexpr size_t kDefaultPageItems = 20;
constexpr size_t kMaxPageItems = 100;

std::string_view AfterStoredPath(const Call& call) {
  return std::string_view(call.request.path).substr(kStoredPath.size());
}

Status SendNotFound(const Call& call, std::string_view id) {
  call.responder.Send(
      ErrorResponse(404, fmt::format("No response with the id {:?} is stored.", id.substr(0, 64))));
  return {};
}

Result<HttpResponse> PageOf(std::vector<Json> items, const HttpRequest& request) {
  const std::string_view order = request.Parameter("order");
  if (!order.empty() && order != "asc" && order != "desc") {
    return Fail(ErrorCode::kInvalidArgument, "'order' must be asc or desc.", "order");
  }
  if (order != "asc") std::ranges::reverse(items);
  size_t limit = kDefaultPageItems;
  if (const std::string_view text = request.Parameter("limit"); !text.empty()) {
    std::from_chars(text.data(), text.data() + text.size(), limit);
    if (limit < 1 || limit > kMaxPageItems || text != std::to_string(limit)) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("'limit' must be an integer from 1 to {}.", kMaxPageItems), "limit");
    }
  }
  auto next = items.begin();
  if (const std::string after(request.Parameter("after")); !after.empty()) {
    next = std::ranges::find_if(items, [&](const Json& item) { return item.at("id") == after; });
    if (next == items.end()) {
      return Fail(ErrorCode::kInvalidArgument, "'after' is not the id of an item.", "after");
    }
    ++next;
  }
  Json page = Json::array();
  while (next != items.end() && page.size() < limit) page.push_back(std::move(*next++));
  return JsonResponse({{"object", "list"},
                       {"first_id", page.empty() ? Json("") : page.front().at("id")},
                       {"last_id", page.empty() ? Json("") : page.back().at("id")},
                       {"has_more", next != items.end()},
                       {"data", page}});
}

Status ServeGet(const ServedModel& model, const Call& call) {
  if (call.request.Parameter("stream") == "true") {
    return Fail(ErrorCode::kUnsupported, "A stored response cannot be streamed again.", "stream");
  }
  std::string_view id = AfterStoredPath(call);
  const bool lists_items = id.ends_with(kItemsSuffix);
  if (lists_items) id.remove_suffix(kItemsSuffix.size());
  const FindStored find = StoredFor(model, call);
  const auto stored = find ? find(id) : nullptr;
  if (stored == nullptr) return SendNotFound(call, id);
  if (!lists_items) {
    call.responder.Send({.content_type = "application/json", .body = ResponseText(*stored)});
    return {};
  }
  return ReadHistory(stored->previous_id, find)
      .and_then([&](std::vector<Json> items) {
        for (Json& item : Json::parse(stored->input)) items.push_back(std::move(item));
        return PageOf(std::move(items), call.request);
      })
      .map([&](HttpResponse page) { call.responder.Send(std::move(page)); });
}

Status ServeDelete(const ServedModel& model, const Call& call) {
  const std::string_view id = AfterStoredPath(call);
  if (model.response_store == nullptr ||
      !model.response_store->Delete(call.tenant.name, id, std::chrono::steady_clock::now())) {
    return SendNotFound(call, id);
  }
  call.responder.Send(JsonResponse({{"id", id}, {"object", "response"}, {"deleted", true}}));
  return {};
}

}  // namespace

FindStored StoredFor(const ServedModel& model, const Call& call) {
  if (model.response_store == nullptr) return {};
  return [&model, &tenant = call.tenant.name, rechecked = false](std::string_view id) mutable {
    if (!std::exchange(rechecked, true)) model.engine.RecheckErasureEpoch(tenant);
    return model.response_store->Find(tenant, id, std::chrono::steady_clock::now());
  };
}

std::vector<Route> StoredRoutes(const ServedModel& model) {
  const auto route = [&](const char* method, Status (*serve)(const ServedModel&, const Call&)) {
    return GuardedRoute(method, fmt::format("{}*", kStoredPath), Route::Thread::kWorker,
                        model.tenants, Access::kTenant, std::bind_front(serve, std::cref(model)));
  };
  return {route("GET", ServeGet), route("DELETE", ServeDelete)};
}

}  // namespace kvkeep::responses
