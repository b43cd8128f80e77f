// One simulated server: the shipped engine and tiers on a clock of their own, with an executor that
// computes nothing and takes as long as the cost model says. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/store/backends.h"
#include "tools/replay/simulation/deployment.h"
#include "tools/replay/simulation/miniature.h"
#include "tools/replay/simulation/timed_io.h"
#include "tools/replay/simulation/timed_store.h"

namespace kvkeep::sim {

class Replica final : private Executor {
 public:
  // Borrows `deployment`.
  Replica(const Deployment& deployment, const Miniature& miniature);

  // Before any other call. `shared` is null if there is no shared tier.
  Status Start(const std::shared_ptr<Shelf>& shared);

  // For a decoder, the end of the step that gave it logits.
  Instant now() const { return io_.now(); }

  // When Advance has something to do. Instant::max() if there is nothing.
  Instant NextEvent() const;

  // Runs one step or one task of a tier.
  void Advance();

  // `at` is no later than NextEvent. False if the request is refused at once.
  bool Submit(Request request, Instant at);

  int64_t preemptions() const { return engine_->stats().preemptions; }

 private:
  const ModelInfo& info() const override { return info_; }
  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override;

  StoreBackend Backend(const char* name, Keyring::Reach reach, std::shared_ptr<Shelf> shelf,
                       int64_t bytes_per_second);
  void Wake();
  bool HasWork() const;
  Seconds TimeOfRamCopies();

  const Deployment& deployment_;
  const Miniature miniature_;
  const ModelInfo info_;
  TimedIo io_;
  Instant step_ended_at_ = kTraceStart;
  Instant next_step_at_ = Instant::max();
  bool is_waiting_ = true;  // The last step computed nothing, and nothing has happened since.
  int64_t ram_copied_bytes_ = 0;
  std::vector<Work> work_;
  std::unique_ptr<Engine> engine_;  // Last, as it uses the others to its end.
};

}  // namespace kvkeep::sim
