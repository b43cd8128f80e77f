// A KV setting, as the formats of a model's layers, and what any measurement of one is given.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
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

// How a long measurement says where it is. Called at every step of the model, so most calls are
// best ignored.
using Progress = std::function<void(std::string_view)>;

}  // namespace kvkeep::quality
