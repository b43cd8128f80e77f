// What a ContextBound comes to on one engine. Immutable; safe to use from any thread.
#pragma once

#include <cstdint>
#include <optional>

#include "kvkeep/context_bound.h"
#include "kvkeep/engine.h"
#include "lib/cache/drop_schedule.h"

namespace kvkeep {

class BoundRules {
 public:
  // `options` are within the executor's limits.
  BoundRules(ModelInfo info, const EngineOptions& options);

  // Nothing stands for the engine's own bound. The other methods need one that passes this.
  Status Check(const std::optional<ContextBound>& bound) const;

  DropSchedule ScheduleOf(const std::optional<ContextBound>& bound) const;

  // The served context: all of the model's if what the bound keeps fits the cache.
  int32_t MaxModelLen(const std::optional<ContextBound>& bound) const;

 private:
  ModelInfo info_;
  ContextBound default_bound_;
  int64_t capacity_bytes_;
  int32_t step_tokens_;
};

}  // namespace kvkeep
