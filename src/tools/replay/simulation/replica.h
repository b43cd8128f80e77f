// One simulated server: the shipped engine and tiers on a clock of their own, with an executor that
// computes nothing and takes as long as the cost model says. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/engine.h"
#include "kvkeep/layout.h"
#include "lib/store/backends.h"
#include "tools/replay/simulation/deployment.h"
#include "tools/replay/simulation/timed_io.h"

namespace kvkeep::sim {

// The engine and its tiers move real bytes, so a simulation gives them a small stand-in for the
// model: the same spans, with blocks of a page or a few, and its state and every capacity and rate
// in proportion.
class ScaledModel {
 public:
  explicit ScaledModel(const Deployment& deployment);

  const Layout& layout() const { return layout_; }

  // From a real size, or a real rate, to its stand-in.
  int64_t InPool(int64_t bytes) const { return Scale(bytes, pool_row_bytes_); }
  int64_t InTier(int64_t bytes) const { return Scale(bytes, tier_row_bytes_); }

 private:
  int64_t Scale(int64_t bytes, int64_t row_bytes) const;

  Layout layout_;
  int64_t pool_row_bytes_;
  int64_t tier_row_bytes_;
};

class Replica final : private Executor {
 public:
  // Borrows `deployment`.
  Replica(const Deployment& deployment, const ScaledModel& scaled);

  // Before any other call. `shared` is null if there is no shared tier.
  Status Start(const std::shared_ptr<StoreContents>& shared);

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

  StoreBackend Backend(const char* name, Keyring::Reach reach,
                       std::shared_ptr<StoreContents> contents, int64_t bytes_per_second);
  void Wake();
  bool HasWork() const;
  Seconds TimeOfRamCopies();

  const Deployment& deployment_;
  const ScaledModel scaled_;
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
