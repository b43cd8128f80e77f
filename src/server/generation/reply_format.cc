#include "server/generation/reply_format.h"

#include <fmt/format.h>

#include <random>

#include "server/http/responses.h"
#include "server/monitor/request_record.h"

namespace kvkeep {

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

}  // namespace kvkeep
