// The flags and variables that put a plan into effect, on kvkeep and on other servers.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/plan/plan.h"
#include "lib/plan/size_units.h"

namespace kvkeep::plan {

struct ServerSettings {
  std::string id;  // "kvkeep", "vllm", "tensorrt_llm" or "nim".
  std::string title;
  std::vector<std::string> lines;  // For a shell. Remarks begin with '#'.
};

// For one replica. `model_name` is what a server would be told to load.
std::vector<ServerSettings> SettingsFor(const Plan& plan, std::string_view model_name,
                                        SizeUnits units);

}  // namespace kvkeep::plan
