#include "server/http/responses.h"

#include <nlohmann/json.hpp>

namespace kvkeep {
namespace {

Json NullIfEmpty(std::string_view text) { return text.empty() ? Json() : Json(text); }

std::string_view ErrorType(int status) {
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

}  // namespace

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

}  // namespace kvkeep
