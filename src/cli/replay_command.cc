// kvkeep replay
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/sizing_flags.h"
#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "lib/plan/restore.h"
#include "tools/plan/find_spec.h"
#include "tools/replay/report.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxCapacityBlocks = int64_t{1} << 40;
constexpr size_t kMaxTierCombinations = 1024;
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
  std::string ram_blocks;
  std::string disk_blocks;
  std::string policies;
  int32_t block_tokens = 0;
  bool json = false;
  std::string html;
  Prices prices{-1, -1, -1};  // Negative where it was not given.
  SimulationFlags simulation;
};

// The sizes to try, in the trace's blocks. Each is empty where its flag was not given.
struct BlockCounts {
  std::vector<int64_t> pool;
  std::vector<int64_t> ram;
  std::vector<int64_t> disk;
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

Result<BlockCounts> ReadBlockCounts(const ReplayFlags& flags) {
  const auto parse = [](const char* flag, const std::string& list) {
    return ParseFlagList(flag, list, ParseCapacity,
                         "a count from 1 to 2^40, with no thousands separator");
  };
  const std::array lists = {parse("--capacity-blocks", flags.capacities),
                            parse("--ram-blocks", flags.ram_blocks),
                            parse("--disk-blocks", flags.disk_blocks)};
  for (const auto& list : lists) {
    if (!list) return Fail(list.error());
  }
  return BlockCounts{*lists[0], *lists[1], *lists[2]};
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
  return !sizing.hardware.gpu.empty() || options.speeds || options.replicas > 0 ||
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
  const plan::HardwareOptions only_a_pool{.kv_cache_bytes = sizing.hardware.kv_cache_bytes};
  if (AsksForTimes(flags, options) || sizing.hardware != only_a_pool ||
      sizing.format != defaults.format || sizing.step_tokens != defaults.step_tokens ||
      flags.block_tokens > 0) {
    return UsageError("the flags for hardware, scheduling, replicas and a target need --model");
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

// What one of the trace's blocks takes in all layers. 0 if neither a model nor the trace tells.
Result<int64_t> BlockBytesOf(const Trace& trace, const std::optional<plan::ModelSpec>& model,
                             const plan::PlanOptions& sizing) {
  if (!model) return trace.block_bytes;
  return plan::MakePlan(*model, {.format = sizing.format, .block_tokens = sizing.block_tokens})
      .map([&](const plan::Plan& plan) {
        const Layout layout = plan::FootprintOf(plan, sizing.format, 1)->layout();
        return layout.RowBytes() * trace.block_tokens / layout.block_tokens();
      });
}

// The pool that the flags for hardware give, as if all replicas were one. 0 if there are none.
Result<int64_t> PoolBytesOf(const std::optional<plan::ModelSpec>& model,
                            const plan::PlanOptions& sizing,
                            const std::optional<sim::Study>& study) {
  if (study) {
    const sim::Deployment& deployment = study->deployment;
    return deployment.pool_bytes / deployment.pool_row_bytes * deployment.layout.RowBytes() *
           deployment.replicas;
  }
  if (!model || sizing.hardware == plan::HardwareOptions{}) {
    return sizing.hardware.kv_cache_bytes.value_or(0);
  }
  return sim::MakePool(*model, sizing).map([](const sim::Pool& pool) {
    return pool.card_bytes * pool.cards;
  });
}

// Where a tier is given in bytes, makes that its one count of blocks.
Status CountBlocks(std::string_view flag, int64_t bytes, int64_t block_bytes,
                   std::vector<int64_t>& counts) {
  if (bytes == 0) return {};
  if (!counts.empty()) {
    return UsageError(fmt::format("{} gives a size that is also given in blocks", flag));
  }
  if (block_bytes == 0) {
    return UsageError(fmt::format(
        "{} needs --model, since the trace does not say how many bytes a block takes; or give "
        "--capacity-blocks, --ram-blocks and --disk-blocks",
        flag));
  }
  if (bytes < block_bytes) {
    return UsageError(
        fmt::format("{} is less than one block, of {}", flag, FormatByteSize(block_bytes)));
  }
  counts = {std::min(bytes / block_bytes, kMaxCapacityBlocks)};
  return {};
}

// Each pool with each RAM and each disk.
Result<std::vector<ByTier>> CombineSizes(const Trace& trace, BlockCounts counts) {
  const bool has_tiers = !counts.ram.empty() || !counts.disk.empty();
  if (counts.pool.empty()) counts.pool = DefaultCapacities(trace);
  if (counts.ram.empty()) counts.ram = {0};
  if (counts.disk.empty()) counts.disk = {0};
  if (has_tiers &&
      counts.pool.size() * counts.ram.size() * counts.disk.size() > kMaxTierCombinations) {
    return UsageError(fmt::format(
        "--capacity-blocks, --ram-blocks and --disk-blocks make more than {} combinations",
        kMaxTierCombinations));
  }
  std::vector<ByTier> sizes;
  for (const int64_t pool : counts.pool) {
    for (const int64_t ram : counts.ram) {
      for (const int64_t disk : counts.disk) sizes.push_back({pool, ram, disk});
    }
  }
  return sizes;
}

// For a model without recurrent state, or none. The report has its study by now, if it gets one.
Status AddHitRates(const std::optional<plan::ModelSpec>& model, const plan::PlanOptions& sizing,
                   std::span<const ReplayPolicy> policies, BlockCounts counts,
                   ReplayReport& report) {
  const Result<int64_t> block_bytes = BlockBytesOf(report.trace, model, sizing);
  if (!block_bytes) return Fail(block_bytes.error());
  Result<int64_t> pool_bytes = PoolBytesOf(model, sizing, report.study);
  if (!pool_bytes) return Fail(pool_bytes.error());
  // Beside a simulation of one pool, the table shows what others would do.
  const bool has_tiers = sizing.ram_cache_bytes > 0 || sizing.disk_cache_bytes > 0;
  if (report.study && (!has_tiers || !counts.pool.empty())) pool_bytes = 0;
  for (const Status& counted :
       {CountBlocks("--kv-cache-memory", *pool_bytes, *block_bytes, counts.pool),
        CountBlocks("--ram-cache", sizing.ram_cache_bytes, *block_bytes, counts.ram),
        CountBlocks("--disk-cache-size", sizing.disk_cache_bytes, *block_bytes, counts.disk)}) {
    if (!counted) return counted;
  }
  report.block_bytes = *block_bytes;
  report.is_cost_of_model = model && model->weights;
  PrefillCost cost = TypicalPrefillCost;
  if (report.is_cost_of_model) cost = std::bind_front(plan::PrefillFlops, std::cref(*model));
  return CombineSizes(report.trace, std::move(counts)).map([&](const std::vector<ByTier>& sizes) {
    report.rates = ReplayHitRates(report.trace, policies, sizes, cost);
  });
}

Status AddCheckpointRates(const plan::ModelSpec& model, const plan::PlanOptions& sizing,
                          std::span<const ReplayPolicy> policies, const BlockCounts& counts,
                          ReplayReport& report) {
  if (!counts.pool.empty() || !counts.ram.empty() || !counts.disk.empty()) {
    return UsageError(
        "--capacity-blocks, --ram-blocks and --disk-blocks cannot count a recurrent model's "
        "checkpoints: give its pool with --kv-cache-memory");
  }
  report.rates = ReplayHitRates(report.trace, policies, {});
  return sim::MakePool(model, sizing)
      .and_then(
          [&](const sim::Pool& pool) { return ReplayCheckpoints(report.trace, pool, policies); })
      .map([&](const CheckpointRates& rates) { report.checkpoints = rates; });
}

// `policies` is empty if its flag was not given.
Result<ReplayReport> ReportOn(const Trace& trace, const SimulationFlags& flags,
                              std::vector<ReplayPolicy> policies, const BlockCounts& counts) {
  const Result<sim::DeploymentOptions> options = DeploymentOptionsOf(flags, trace);
  if (!options) return Fail(options.error());
  const Result<std::optional<plan::ModelSpec>> model = FindModelIfNamed(flags, *options);
  if (!model) return Fail(model.error());
  const plan::PlanOptions& sizing = options->sizing;
  const bool has_state = *model && (*model)->is_recurrent();
  if (policies.empty()) {
    policies = {ReplayPolicy::kLru, ReplayPolicy::kDefault};
    if (!has_state) policies.push_back(ReplayPolicy::kOptimal);
  }

  ReplayReport report{.trace = trace};
  if (has_state) {
    const Status added = AddCheckpointRates(**model, sizing, policies, counts, report);
    if (!added) return Fail(added.error());
  }
  // Checkpoints are replayed in steps but with no tiers, and blocks the other way round.
  const bool is_unheeded = has_state ? sizing.ram_cache_bytes > 0 || sizing.disk_cache_bytes > 0
                                     : sizing.step_tokens != plan::PlanOptions().step_tokens;
  if (*model && (is_unheeded || AsksForTimes(flags, *options))) {
    Result<sim::Study> study = StudyOf(trace, **model, flags, *options);
    if (!study) return Fail(study.error());
    report.study = std::move(*study);
  }
  if (has_state) return report;
  return AddHitRates(*model, sizing, policies, counts, report).map([&] { return report; });
}

Status Replay(const ReplayFlags& flags) {
  const auto policies =
      ParseFlagList("--policy", flags.policies, ParseReplayPolicy, "lru, default or optimal");
  if (!policies) return Fail(policies.error());
  const Result<BlockCounts> counts = ReadBlockCounts(flags);
  if (!counts) return Fail(counts.error());
  const Result<std::optional<Prices>> prices = ReadPrices(flags.prices);
  if (!prices) return Fail(prices.error());
  Status writable = CheckHtmlFile(flags.html, {flags.trace}, "the trace");
  if (!writable) return writable;
  const Result<Trace> trace = flags.trace == "-"
                                  ? ReadTrace(std::cin, "standard input", flags.block_tokens)
                                  : ReadTrace(flags.trace, flags.block_tokens);
  if (!trace) return Fail(trace.error());

  Result<ReplayReport> report = ReportOn(*trace, flags.simulation, *policies, *counts);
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
         std::string("The model, for its bytes, its compute and any checkpoints. With --gpu or "
                     "--speed, serving it is simulated. ") +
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
             "Sizes of the pool in the trace's blocks, with commas between (default: eight that "
             "suit "
             "the trace)"},
            {"--ram-blocks", &flags->ram_blocks,
             "The same for a RAM cache below it (default: none)"},
            {"--disk-blocks", &flags->disk_blocks, "The same for a disk cache (default: none)"},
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
