// Whole responses in JSON. Errors are in OpenAI's shape, which other APIs reword.
#pragma once

#include <string_view>

#include "kvkeep/result.h"
#include "lib/json/json.h"
#include "server/http/http.h"

namespace kvkeep {

HttpResponse JsonResponse(const Json& body);

// An empty `param` or `code` is sent as null.
HttpResponse ErrorResponse(int status, std::string_view message, std::string_view param = {},
                           std::string_view code = {});
HttpResponse ErrorResponse(const Error& error);

}  // namespace kvkeep
