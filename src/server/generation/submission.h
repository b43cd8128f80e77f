// A request as the engine is to run it. Every request of the server reaches the engine through one
// of these, so the limits of its tenant and the server's own settings are applied here, once.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "kvkeep/request.h"
#include "lib/base/instant.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"
#include "server/http/tenants.h"

namespace kvkeep {

class Submission {
 public:
  // It borrows the model. With no `received_at`, the request counts as new when it is submitted.
  Submission(const ServedModel& model, const Tenant& tenant, TokenizedRequest request,
             std::optional<Instant> received_at = std::nullopt);
  Submission(const ServedModel& model, const Call& call, TokenizedRequest request);

  // Its priority is the one that it runs at, and its context bound is set.
  const TokenizedRequest& request() const { return request_; }

  // Moves one of the prompts into a request for the engine, which still lacks its decoders.
  Request TakePrompt(size_t index);

 private:
  const ServedModel& model_;
  std::string tenant_;
  TokenizedRequest request_;
  std::optional<Instant> received_at_;
};

}  // namespace kvkeep
