#include "server/http/http.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace kvkeep {
namespace {

Json NullIfEmpty(std::string_view text) { return text.empty() ? Json() : Json(text); }

std::string_view ErrorType(int status) {
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

bool TakesPath(const Route& route, std::string_view path) {
  const std::string_view own = route.path;
  return own.ends_with('*') ? path.starts_with(own.substr(0, own.size() - 1)) : path == own;
}

}  // namespace

std::string_view HttpRequest::Header(std::string_view name) const {
  const auto found = std::ranges::find(headers, name, &HttpHeaders::value_type::first);
  return found == headers.end() ? std::string_view() : found->second;
}

std::string_view HttpRequest::Parameter(std::string_view name) const {
  for (std::string_view rest = query; !rest.empty();) {
    const std::string_view pair = rest.substr(0, rest.find('&'));
    if (pair.starts_with(name) && pair.substr(name.size()).starts_with('=')) {
      return pair.substr(name.size() + 1);
    }
    rest.remove_prefix(std::min(pair.size() + 1, rest.size()));
  }
  return {};
}

HttpResponse JsonResponse(const Json& body) {
  return {.content_type = "application/json", .body = ToText(body)};
}

HttpResponse ErrorResponse(int status, std::string_view message, std::string_view param,
                           std::string_view code) {
  HttpResponse response = JsonResponse({{"error",
                                         {{"message", message},
                                          {"type", ErrorType(status)},
                                          {"param", NullIfEmpty(param)},
                                          {"code", NullIfEmpty(code)}}}});
  response.status = status;
  if (status == 429 || status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse ErrorResponse(const Error& error) {
  const auto as = [&](int status, std::string_view code = {}) {
    return ErrorResponse(status, error.message, error.field, code);
  };
  switch (error.code) {
    case ErrorCode::kInvalidArgument:
      return as(400);
    case ErrorCode::kContextLengthExceeded:
      return as(400, "context_length_exceeded");
    case ErrorCode::kUnsupported:
      return as(400, "unsupported_parameter");
    case ErrorCode::kOverloaded:
      return as(429);
    case ErrorCode::kUnavailable:
      return as(503);
    case ErrorCode::kIo:
    case ErrorCode::kInternal:
      break;
  }
  return as(500);
}

tl::expected<const Route*, HttpResponse> HttpService::FindRoute(std::string_view method,
                                                                std::string_view path) const {
  std::string allowed;
  for (const Route& route : routes) {
    if (!TakesPath(route, path)) continue;
    if (route.method == method) return &route;
    allowed += (allowed.empty() ? "" : ", ") + route.method;
  }
  if (allowed.empty()) {
    return tl::unexpected(format_error(404, fmt::format("There is nothing at {}.", path)));
  }
  HttpResponse response = format_error(405, fmt::format("Use {} for {}.", allowed, path));
  response.headers.emplace_back("Allow", allowed);
  return tl::unexpected(std::move(response));
}

}  // namespace kvkeep
