// One run of a request's prompts on the engine, and the clients that it answers. Thread-safe: a
// worker starts it, the engine's thread feeds it, and the I/O thread reports clients that leave.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "server/generation/generation_request.h"
#include "server/generation/reply_writer.h"
#include "server/generation/served_model.h"
#include "server/http/access.h"

namespace kvkeep {

// None if every block of the prompt stays anyway.
std::vector<int32_t> ResumePointsFor(const ServedModel& model, const GenerationRequest& request,
                                     std::span<const Token> prompt);

class Generation : public std::enable_shared_from_this<Generation> {
 public:
  // Given one, a generation keeps its replies for clients that join later, for as long as `reserve`
  // grants it their memory.
  struct Keeper {
    std::function<bool(const Generation&, int64_t bytes)> reserve;
    std::function<void(const Generation&)> forget;  // It will never be whole.
  };

  Generation(const ServedModel& model, const GenerationRequest& request,
             std::optional<Keeper> keeper = std::nullopt);

  // Gives the client all that there is so far, and the rest as it comes. The work is cancelled when
  // the last client leaves. False if the start of the replies is no longer there.
  bool Join(const std::shared_ptr<ReplyWriter>& writer, const Responder& responder);

  // Call it once. Clients hear of any failure.
  void Start(GenerationRequest request, const Call& call);

 private:
  Request MakeRequest(GenerationRequest& request, size_t prompt, const Call& call);
  void OnAdmitted(bool is_last_prompt);
  bool is_open() const { return submitted_ && admitted_; }
  void Open();
  void Receive(size_t choice, ReplyPart part);
  void Leave(const ReplyWriter* writer);
  void CatchUp(ReplyWriter& writer) const;
  void StopKeeping();
  void Abort(const Outcome& outcome);

  const ServedModel& model_;
  std::mutex mutex_;
  std::optional<Keeper> keeper_;
  std::vector<std::shared_ptr<ReplyWriter>> writers_;
  std::vector<RequestId> ids_;
  // Each choice so far. Without a keeper, only until the generation is open: nothing may reach a
  // client while the request can still be refused.
  std::vector<std::optional<ReplyPart>> kept_;
  size_t unfinished_;
  bool submitted_ = false;  // Every prompt.
  bool admitted_ = false;   // Any prompt.
  bool aborted_ = false;
};

}  // namespace kvkeep
