// kvkeep replay
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/sizing_flags.h"
#include "lib/base/strings.h"
#include "tools/plan/find_spec.h"
#include "tools/replay/report.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxCapacityBlocks = int64_t{1} << 40;
constexpr int32_t kMaxTraceBlockTokens = 1 << 20;
constexpr double kMaxPrice = 1e12;

struct SimulationFlags {
  std::string model;
  SizingFlags sizing;
  sim::DeploymentOptions options;
  int32_t block_tokens = 0;
  std::vector<double> speeds;
  std::optional<int64_t> shared_bytes;
  std::optional<int64_t> ram_rate;
  std::optional<int64_t> disk_rate;
  std::optional<int64_t> shared_rate;
  std::chrono::milliseconds ttft_target{0};
};

struct ReplayFlags {
  std::string trace;
  std::string capacities;
  std::string policies;
  int32_t block_tokens = 0;
  bool json = false;
  std::string html;
  Prices prices{-1, -1, -1};  // Negative where it was not given.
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
      return UsageError(fmt::format("{}: {:?} is not {}", flag, item, expected));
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

// Nothing if no price was given.
Result<std::optional<Prices>> ReadPrices(const Prices& given) {
  if (std::max({given.input, given.cached, given.output}) < 0) return std::nullopt;
  if (std::min(given.input, given.cached) < 0) {
    return UsageError("a cost needs --input-price and --cached-price");
  }
  return Prices{given.input, given.cached, std::max(given.output, 0.0)};
}

Result<std::array<sim::Speed, 2>> ReadSpeeds(const std::vector<double>& numbers) {
  const auto is_valid = [](double number) {
    return number > 0 && number <= plan::kMaxContextTokens;
  };
  if (numbers.size() != 6 || !std::ranges::all_of(numbers, is_valid)) {
    return UsageError(
        "give --speed twice, each with a prompt's tokens and then prefill and decode in "
        "tokens a second, such as --speed 512,580,97 --speed 4096,396,65");
  }
  const auto at = [&](size_t first) {
    return sim::Speed{static_cast<int32_t>(std::ceil(numbers[first])), numbers[first + 1],
                      numbers[first + 2]};
  };
  return std::array{at(0), at(3)};
}

// Whether any flag was given that only a simulation in time would heed.
bool AsksForTimes(const SimulationFlags& flags, const sim::DeploymentOptions& options) {
  const sim::DeploymentOptions defaults;
  const plan::PlanOptions& sizing = options.sizing;
  return !sizing.hardware.gpu.empty() || sizing.ram_cache_bytes > 0 ||
         sizing.disk_cache_bytes > 0 || options.speeds || options.replicas > 0 ||
         options.max_num_seqs != defaults.max_num_seqs ||
         options.rate_scale != defaults.rate_scale || flags.ttft_target.count() > 0 ||
         flags.shared_bytes || flags.ram_rate || flags.disk_rate || flags.shared_rate;
}

Result<sim::DeploymentOptions> DeploymentOptionsOf(const SimulationFlags& flags,
                                                   const Trace& trace) {
  sim::DeploymentOptions options = flags.options;
  options.sizing.block_tokens =
      flags.block_tokens > 0
          ? flags.block_tokens
          : std::clamp<int32_t>(std::bit_floor<uint32_t>(trace.block_tokens), 16, 256);
  options.shared_cache_bytes = flags.shared_bytes.value_or(0);
  sim::Bandwidths& rates = options.bandwidths;
  rates = {flags.ram_rate.value_or(rates.ram_bytes_per_second),
           flags.disk_rate.value_or(rates.disk_bytes_per_second),
           flags.shared_rate.value_or(rates.shared_bytes_per_second)};
  if (!flags.speeds.empty()) {
    const auto speeds = ReadSpeeds(flags.speeds);
    if (!speeds) return Fail(speeds.error());
    options.speeds = *speeds;
  }
  return flags.sizing.Apply(options.sizing).map([&] { return options; });
}

// Nothing without --model. A flag that would then be ignored is an error.
Result<std::optional<plan::ModelSpec>> FindModelIfNamed(const SimulationFlags& flags,
                                                        const sim::DeploymentOptions& options) {
  if (!flags.model.empty()) return FindSpec(flags.model);
  const plan::PlanOptions defaults;
  const plan::PlanOptions& sizing = options.sizing;
  if (AsksForTimes(flags, options) || sizing.hardware != defaults.hardware ||
      sizing.format != defaults.format || sizing.step_tokens != defaults.step_tokens ||
      flags.block_tokens > 0) {
    return UsageError(
        "the flags for hardware, tiers, scheduling, replicas and a target need --model");
  }
  return std::nullopt;
}

Result<sim::Study> StudyOf(const Trace& trace, const plan::ModelSpec& model,
                           const SimulationFlags& flags, const sim::DeploymentOptions& options) {
  const std::optional<Seconds> target =
      flags.ttft_target.count() > 0 ? std::optional<Seconds>(flags.ttft_target) : std::nullopt;
  return sim::MakeDeployment(model, options).and_then([&](const sim::Deployment& deployment) {
    return sim::RunStudy(trace, deployment, target);
  });
}

// `policies` and `capacities` are empty where their flags were not given.
Result<ReplayReport> ReportOn(const Trace& trace, const SimulationFlags& flags,
                              std::vector<ReplayPolicy> policies, std::vector<int64_t> capacities) {
  const Result<sim::DeploymentOptions> options = DeploymentOptionsOf(flags, trace);
  if (!options) return Fail(options.error());
  const Result<std::optional<plan::ModelSpec>> model = FindModelIfNamed(flags, *options);
  if (!model) return Fail(model.error());
  const bool has_state = *model && (*model)->is_recurrent();
  if (policies.empty()) {
    policies = {ReplayPolicy::kLru, ReplayPolicy::kDefault};
    if (!has_state) policies.push_back(ReplayPolicy::kOptimal);
  }

  ReplayReport report{.trace = trace};
  if (has_state) {
    if (!capacities.empty()) {
      return UsageError(
          "--capacity-blocks cannot count a recurrent model's checkpoints: give its pool with "
          "--kv-cache-memory");
    }
    const auto rates = sim::MakePool(**model, options->sizing).and_then([&](const sim::Pool& pool) {
      return ReplayCheckpoints(trace, pool, policies);
    });
    if (!rates) return Fail(rates.error());
    report.checkpoints = *rates;
  } else if (capacities.empty()) {
    capacities = DefaultCapacities(trace);
  }
  if (*model && (!has_state || AsksForTimes(flags, *options))) {
    Result<sim::Study> study = StudyOf(trace, **model, flags, *options);
    if (!study) return Fail(study.error());
    report.study = std::move(*study);
  }
  report.rates = ReplayHitRates(trace, policies, capacities);
  return report;
}

Status Replay(const ReplayFlags& flags) {
  const auto policies =
      ParseFlagList("--policy", flags.policies, ParseReplayPolicy, "lru, default or optimal");
  if (!policies) return Fail(policies.error());
  const auto capacities = ParseFlagList("--capacity-blocks", flags.capacities, ParseCapacity,
                                        "a count from 1 to 2^40, with no thousands separator");
  if (!capacities) return Fail(capacities.error());
  const Result<std::optional<Prices>> prices = ReadPrices(flags.prices);
  if (!prices) return Fail(prices.error());
  Status writable = CheckHtmlFile(flags.html, {flags.trace}, "the trace");
  if (!writable) return writable;
  const Result<Trace> trace = flags.trace == "-"
                                  ? ReadTrace(std::cin, "standard input", flags.block_tokens)
                                  : ReadTrace(flags.trace, flags.block_tokens);
  if (!trace) return Fail(trace.error());

  Result<ReplayReport> report = ReportOn(*trace, flags.simulation, *policies, *capacities);
  if (!report) return Fail(report.error());
  report->prices = *prices;
  Status printed = Print(flags.json ? report->JsonText() : report->Text());
  if (!printed) return printed;
  if (flags.html.empty()) return {};
  const std::string name = std::filesystem::path(flags.trace).filename().string();
  return WriteOutput(flags.html, report->Html("Replay of " + name));
}

std::vector<Argument> PriceArguments(Prices& given) {
  return {{"--input-price", NumberValue{&given.input, 0, kMaxPrice},
           "For a million input tokens; gives the cost with and without a cache"},
          {"--cached-price", NumberValue{&given.cached, 0, kMaxPrice},
           "For a million input tokens that hit"},
          {"--output-price", NumberValue{&given.output, 0, kMaxPrice},
           "For a million output tokens (default: 0)"}};
}

std::vector<Argument> SimulationArguments(SimulationFlags& flags) {
  return Concatenate(
      {{{"--model", &flags.model,
         std::string("Simulate serving this model, and its checkpoints if it is recurrent. ") +
             kSpecHelp}},
       flags.sizing.Arguments(),
       {{"--speed", &flags.speeds,
         "TOKENS,PREFILL,DECODE: one user's measured tokens a second with a prompt of that length. "
         "Give two, in place of the card's speed"},
        {"--ttft-target", DurationValue{&flags.ttft_target},
         "Also find the smallest memory for KV at which the p95 TTFT is within this"},
        {"--replicas", IntegerValue{&flags.options.replicas, 1, sim::kMaxReplicas},
         "Servers with that hardware, under random and prefix-aware routing"},
        {"--shared-cache", ByteSizeValue{&flags.shared_bytes},
         "The size of a tier that replicas share (default with several: four times their pools)"},
        {"--ram-bandwidth", ByteSizeValue{&flags.ram_rate},
         "Bytes a second between a card and the RAM cache (default: 10GB)"},
        {"--disk-bandwidth", ByteSizeValue{&flags.disk_rate}, "For the disk cache (default: 3GB)"},
        {"--shared-bandwidth", ByteSizeValue{&flags.shared_rate},
         "Between a replica and the shared tier (default: 3GB)"},
        {"--rate-scale", NumberValue{&flags.options.rate_scale, 1e-6, 1e6},
         "Requests arrive this many times as fast as in the trace"},
        {"--max-num-seqs", IntegerValue{&flags.options.max_num_seqs, 1, 1024},
         "The most requests that run at once on a replica"},
        {"--max-num-batched-tokens", IntegerValue{&flags.options.sizing.step_tokens, 1, 16384},
         "The most tokens in one step"},
        {"--kv-block-size", IntegerValue{&flags.block_tokens, 16, 256},
         "Tokens in a simulated KV block (default: the trace's, up to 256)"}}});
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
            {"--policy", &flags->policies,
             "Eviction policies, with commas between: lru, default or optimal (default: all that "
             "apply)"},
            {"--block-size", IntegerValue{&flags->block_tokens, 1, kMaxTraceBlockTokens},
             "The tokens that one of the trace's ids stands for (default: found from the trace)"},
            {"--json", &flags->json, "Print JSON instead of a table"},
            {"--html", &flags->html, "Write a self-contained page of charts to this file"}},
           PriceArguments(flags->prices),
           SimulationArguments(flags->simulation)}),
      .run = [flags] { return Replay(*flags); }};
}

}  // namespace kvkeep
