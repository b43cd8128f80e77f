// kvkeep replay
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <iostream>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/price_flags.h"
#include "cli/simulation_flags.h"
#include "lib/base/strings.h"
#include "tools/replay/simulation/replay_report.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxCapacityBlocks = int64_t{1} << 40;
constexpr int32_t kMaxTraceBlockTokens = 1 << 20;

struct ReplayFlags {
  std::string trace;
  std::string capacities;
  std::string policies = "lru,default,optimal";
  int32_t block_tokens = 0;
  bool json = false;
  std::string html;
  PriceFlags prices;
  SimulationFlags simulation;
};

// Items with commas between, each once. `parse` returns nothing for one that is not `expected`.
template <typename T>
Result<std::vector<T>> ParseFlagList(std::string_view flag, const std::string& list,
                                     std::optional<T> (*parse)(std::string_view),
                                     std::string_view expected) {
  std::vector<T> values;
  std::istringstream items(list);
  for (std::string item; std::getline(items, item, ',');) {
    const std::optional<T> value = parse(Trim(item));
    if (!value) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{}: {:?} is not {}", flag, item, expected));
    }
    if (std::ranges::find(values, *value) == values.end()) values.push_back(*value);
  }
  return values;
}

// A leading zero is refused, since it is most likely the end of "4,000".
std::optional<int64_t> ParseCapacity(std::string_view text) {
  int64_t blocks = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), blocks);
  const bool valid = error == std::errc() && rest == text.end() && !text.starts_with('0') &&
                     blocks > 0 && blocks <= kMaxCapacityBlocks;
  return valid ? std::optional(blocks) : std::nullopt;
}

std::optional<ReplayPolicy> ParseReplayPolicy(std::string_view text) {
  const auto* const name = std::ranges::find(kReplayPolicyNames, ToLower(std::string(text)));
  if (name == kReplayPolicyNames.end()) return std::nullopt;
  return static_cast<ReplayPolicy>(name - kReplayPolicyNames.begin());
}

Status Replay(const ReplayFlags& flags) {
  const auto policies =
      ParseFlagList("--policy", flags.policies, ParseReplayPolicy, "lru, default or optimal");
  if (!policies) return Fail(policies.error());
  auto capacities = ParseFlagList("--capacity-blocks", flags.capacities, ParseCapacity,
                                  "a count from 1 to 2^40, with no thousands separator");
  if (!capacities) return Fail(capacities.error());
  const Result<std::optional<Prices>> prices = flags.prices.Read();
  if (!prices) return Fail(prices.error());
  Status writable = CheckHtmlFile(flags.html, {flags.trace}, "the trace");
  if (!writable) return writable;
  const Result<Trace> trace = flags.trace == "-"
                                  ? ReadTrace(std::cin, "standard input", flags.block_tokens)
                                  : ReadTrace(flags.trace, flags.block_tokens);
  if (!trace) return Fail(trace.error());
  if (capacities->empty()) *capacities = DefaultCapacities(*trace);

  Result<std::optional<sim::Study>> study = flags.simulation.Run(*trace);
  if (!study) return Fail(study.error());
  const ReplayReport report{*trace, ReplayHitRates(*trace, *policies, *capacities), *prices,
                            std::move(*study)};
  Status printed = Print(flags.json ? report.JsonText() : report.Text());
  if (!printed) return printed;
  if (flags.html.empty()) return {};
  const std::string name = std::filesystem::path(flags.trace).filename().string();
  return WriteOutput(flags.html, report.Html("Replay of " + name));
}

}  // namespace

Command ReplayCommand() {
  const auto flags = std::make_shared<ReplayFlags>();
  return {
      .name = "replay",
      .help = "Run a trace of requests through the real cache, or a simulated deployment",
      .arguments = Concatenate(
          {{{"TRACE", &flags->trace,
             "JSON lines in Mooncake's format, or a --request-log; - is standard input"},
            {"--capacity-blocks", &flags->capacities,
             "Cache sizes in the trace's blocks, with commas between (default: eight that suit "
             "the trace)"},
            {"--policy", &flags->policies, "Eviction policies, with commas between"},
            {"--block-size", IntegerValue{&flags->block_tokens, 1, kMaxTraceBlockTokens},
             "The tokens that one of the trace's ids stands for (default: found from the trace)"},
            {"--json", &flags->json, "Print JSON instead of a table"},
            {"--html", &flags->html, "Write a self-contained page of charts to this file"}},
           flags->prices.Arguments(),
           flags->simulation.Arguments()}),
      .run = [flags] { return Replay(*flags); }};
}

}  // namespace kvkeep
