#include "server/http/anthropic_error.h"

#include <nlohmann/json.hpp>

namespace kvkeep {
namespace {

std::string_view AnthropicErrorType(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "api_error";
}

}  // namespace

HttpResponse AsAnthropicError(HttpResponse error) {
  const Json cause = ParseJson(error.body).value()["error"];
  error.body = ToText(
      {{"type", "error"},
       {"error",
        {{"type", AnthropicErrorType(error.status)}, {"message", cause.value("message", "")}}}});
  return error;
}

}  // namespace kvkeep
