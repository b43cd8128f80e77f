// The handlers of guarded routes, which run on a worker. `body` is the call's JSON.
#pragma once

#include "kvkeep/result.h"
#include "lib/json/field.h"
#include "server/generation/served_model.h"
#include "server/http/access.h"

namespace kvkeep {

Status ServeCompletion(const ServedModel& model, const Call& call, const Field& body);
Status ServeChatCompletion(const ServedModel& model, const Call& call, const Field& body);
Status ServeMessages(const ServedModel& model, const Call& call, const Field& body);
Status ServeCountTokens(const ServedModel& model, const Call& call, const Field& body);
Status ServeTokenize(const ServedModel& model, const Call& call, const Field& body);

Status ServeExplain(const ServedModel& model, const Call& call, const Field& body);
Status ServeWarm(const ServedModel& model, const Call& call, const Field& body);
Status ServeEraseCache(const ServedModel& model, const Call& call);
Status ServeResetPrefixCache(const ServedModel& model, const Call& call);

}  // namespace kvkeep
