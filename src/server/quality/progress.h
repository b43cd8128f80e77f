// How a long measurement says where it is.
#pragma once

#include <functional>
#include <string_view>

namespace kvkeep::quality {

// Called at every step of the model, so most calls are best ignored.
using Progress = std::function<void(std::string_view)>;

}  // namespace kvkeep::quality
