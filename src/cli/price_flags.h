// The flags for the prices of tokens.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cli/command.h"
#include "tools/replay/prices.h"

namespace kvkeep {

class PriceFlags {
 public:
  std::vector<Argument> Arguments() {
    return {{"--input-price", NumberValue{&given_.input, 0, kMaxPrice},
             "For a million input tokens; gives the cost with and without a cache"},
            {"--cached-price", NumberValue{&given_.cached, 0, kMaxPrice},
             "For a million input tokens that hit"},
            {"--output-price", NumberValue{&given_.output, 0, kMaxPrice},
             "For a million output tokens (default: 0)"}};
  }

  // Nothing if no price was given.
  Result<std::optional<Prices>> Read() const {
    if (std::max({given_.input, given_.cached, given_.output}) < 0) return std::nullopt;
    if (std::min(given_.input, given_.cached) < 0) {
      return Fail(ErrorCode::kInvalidArgument, "a cost needs --input-price and --cached-price");
    }
    return Prices{given_.input, given_.cached, std::max(given_.output, 0.0)};
  }

 private:
  static constexpr double kMaxPrice = 1e12;

  Prices given_{-1, -1, -1};
};

}  // namespace kvkeep
