// A KV setting, as the formats of a model's layers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/kv_format.h"
#include "kvkeep/layout.h"
#include "kvkeep/result.h"

namespace kvkeep::quality {

using Formats = std::vector<KvFormat>;  // One for all layers, or one for each.

// Makes an executor of one model that honours `StepSequence::logit_rows`.
using ExecutorFactory = std::function<Result<std::unique_ptr<Executor>>(const Formats&)>;

// One for each layer.
Formats FormatsOf(const Layout& layout);

// Such as "int4", or "int8 in layers 0-2, 7; int4 in layers 3-6".
std::string Describe(const Formats& formats);

}  // namespace kvkeep::quality
