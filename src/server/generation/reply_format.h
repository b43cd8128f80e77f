// How one API words the reply to one request. Use it from one thread at a time.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "server/chat/reply_builder.h"
#include "server/generation/generation_request.h"
#include "server/generation/served_model.h"
#include "server/http/http.h"

namespace kvkeep {

class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  virtual const std::string& id() const = 0;

  // Each of `choices` has its outcome.
  virtual HttpResponse Whole(std::span<const ReplyPart> choices) const = 0;

  // These give the bytes of server-sent events, of which there may be none.
  virtual std::string Events(size_t choice, const ReplyPart& part, bool first) = 0;
  virtual std::string LastEvents(std::span<const ReplyPart> choices) const = 0;
  virtual std::string FailureEvents(const HttpResponse& failure) const = 0;

  // `error` is an ErrorResponse.
  virtual HttpResponse Failure(HttpResponse error) const { return error; }
};

using MakeReplyFormat =
    std::function<std::unique_ptr<ReplyFormat>(const ServedModel&, const GenerationRequest&)>;

// The ErrorResponse for a request that was not completed.
HttpResponse FailureResponse(const Outcome& outcome);

std::string RandomId(std::string_view prefix);

}  // namespace kvkeep
