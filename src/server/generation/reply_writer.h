// Carries a generation's replies to one client, and accounts for that client's request. Its
// generation calls it under a lock. After the request has ended, calls do nothing.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "server/generation/generation_request.h"
#include "server/generation/reply_format.h"
#include "server/generation/served_model.h"
#include "server/http/access.h"
#include "server/monitor/request_record.h"

namespace kvkeep {

class ReplyWriter {
 public:
  enum class CacheUse { kOff, kBypass, kMiss, kHit };

  ReplyWriter(const ServedModel& model, const GenerationRequest& request,
              const MakeReplyFormat& make_format, const Call& call, CacheUse cache_use);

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
