// The steps of making an engine, which a simulation and PagedCache take apart.
#pragma once

#include <memory>

#include "kvkeep/engine.h"
#include "lib/engine/history_limits.h"
#include "lib/store/backends.h"

namespace kvkeep {

struct EngineFactory {
  // Checks the options, and opens the stores that they name.
  static Result<TierBackends> OpenTiers(const ModelInfo& info, const EngineOptions& options);

  // Engine::Create, with tiers that the caller has made. Of `options.tiers`, only the timeout
  // counts.
  static Result<std::unique_ptr<Engine>> Create(Executor& executor, const EngineOptions& options,
                                                TierBackends backends,
                                                const HistoryLimits& limits = {});

  // Between steps.
  static void CheckInvariants(const Engine& engine);
};

}  // namespace kvkeep
