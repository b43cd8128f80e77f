// A request's way up: the parts of its replies, in one API's format, to one client.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/reply_builder.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"
#include "server/http/tenants.h"
#include "server/monitor/request_record.h"

namespace kvkeep {

// How one API words the reply to one request. Use it from one thread at a time. Events are made on
// the engine's thread, so their cost must go with the size of the part, and not of the reply.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  virtual const std::string& id() const = 0;
  // For the request log, which must not hold an id that gives access to a text.
  virtual std::string LoggedId() const { return id(); }

  // Each of `choices` has its outcome.
  virtual HttpResponse Whole(std::span<const ReplyPart> choices) const = 0;

  // These give the bytes of server-sent events, of which there may be none.
  virtual std::string Events(size_t choice, const ReplyPart& part, bool first) = 0;
  virtual std::string LastEvents(std::span<const ReplyPart> choices) const = 0;
  virtual std::string FailureEvents(const HttpResponse& failure) const = 0;

  // `error` is an ErrorResponse.
  virtual HttpResponse Failure(HttpResponse error) const { return error; }
};

// The request is a Submission's. The format borrows only the model.
using MakeReplyFormat =
    std::function<std::unique_ptr<ReplyFormat>(const ServedModel&, const TokenizedRequest&)>;

// The ErrorResponse for a request that was not completed.
HttpResponse FailureResponse(const Outcome& outcome);

std::string RandomId(std::string_view prefix);

// Adds kvkeep's own count to an API's usage, unless the choices ran under no context bound.
void AddDroppedTokens(std::span<const ReplyPart> choices, Json& usage);

// Carries a generation's replies to one client, and accounts for that client's request. Its
// generation calls it under a lock. After the request has ended, calls do nothing.
class ReplyWriter {
 public:
  enum class CacheUse { kOff, kBypass, kMiss, kHit };

  ReplyWriter(const ServedModel& model, const Call& call, const TokenizedRequest& request,
              std::unique_ptr<ReplyFormat> format, CacheUse cache_use);

  // The request can no longer be refused. Comes before any part.
  void Open();
  void Deliver(size_t choice, ReplyPart part);

  // Ends the request, for a reason that is not kStop or kLength.
  void Fail(const Outcome& outcome);

 private:
  Seconds Elapsed() const;
  void TimeToken(size_t choice);
  void Count(size_t choice, Outcome& outcome);
  void SendEnd();
  void EndStream(std::string events) const;
  void Record();

  const ServedModel& model_;
  const std::shared_ptr<ReplyFormat> format_;
  const Responder responder_;
  const Instant received_at_;
  const size_t replies_per_prompt_;
  const bool stream_;
  const HttpHeaders headers_;
  std::vector<ReplyPart> choices_;                        // Of a stream, only the outcomes.
  std::vector<std::optional<Seconds>> last_token_after_;  // [choice]
  RequestRecord record_;
  bool ended_ = false;
};

}  // namespace kvkeep
