// What a trace's tokens cost, with and without a cache. Plain values.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "lib/json/json.h"
#include "tools/report/table.h"

namespace kvkeep {

struct TokenCounts {
  int64_t input = 0;
  int64_t cached = 0;  // Those of the input that were hits.
  int64_t output = 0;
};

// For a million tokens, in any one currency.
struct Prices {
  double input = 0;
  double cached = 0;
  double output = 0;
};

struct Bill {
  double without_cache = 0;
  double with_cache = 0;
  double input_saving = 0;  // Shares of the cost without a cache.
  double saving = 0;
};

Bill BillFor(const TokenCounts& tokens, const Prices& prices);

struct NamedTokens {
  std::string name;
  TokenCounts tokens;
};

report::Table BillTable(std::span<const NamedTokens> rows, const Prices& prices);

Json ToJson(const Bill& bill);

}  // namespace kvkeep
