// Makes an engine on tiers and a clock of the caller's, as a simulation needs to.
#pragma once

#include <memory>

#include "kvkeep/engine.h"
#include "lib/manager/options.h"

namespace kvkeep {

class KvManager;

// Histories fill with traffic, so beside a small cache they are small, and its memory levels off
// early and low. They are whole where pool, RAM and disk hold 512 MiB together, and below that
// shrink in proportion, down to a 32nd.
HistoryLimits HistoryLimitsFor(const EngineOptions& options);

struct EngineFactory {
  // Engine::Create, with options that are valid. Of `options.tiers`, only the timeout counts.
  static Result<std::unique_ptr<Engine>> Create(Executor& executor, const EngineOptions& options,
                                                TierBackends backends,
                                                const HistoryLimits& limits = {});

  // Between steps.
  static void CheckInvariants(const Engine& engine);
  static const KvManager& ManagerOf(const Engine& engine);
};

}  // namespace kvkeep
