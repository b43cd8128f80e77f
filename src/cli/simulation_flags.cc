#include "cli/simulation_flags.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "tools/plan/find_spec.h"

namespace kvkeep {
namespace {

Result<std::array<sim::Speed, 2>> ReadSpeeds(const std::vector<double>& numbers) {
  const auto is_valid = [](double number) {
    return number > 0 && number <= plan::kMaxContextTokens;
  };
  if (numbers.size() != 6 || !std::ranges::all_of(numbers, is_valid)) {
    return Fail(ErrorCode::kInvalidArgument,
                "give --speed twice, each with a prompt's tokens and then prefill and decode in "
                "tokens a second, such as --speed 512,580,97 --speed 4096,396,65");
  }
  const auto at = [&](size_t first) {
    return sim::Speed{static_cast<int32_t>(std::ceil(numbers[first])), numbers[first + 1],
                      numbers[first + 2]};
  };
  return std::array{at(0), at(3)};
}

bool AsksForSimulation(const sim::DeploymentOptions& options) {
  const sim::DeploymentOptions defaults;
  const plan::PlanOptions& sizing = options.sizing;
  return sizing.hardware != defaults.sizing.hardware || sizing.format != defaults.sizing.format ||
         sizing.step_tokens != defaults.sizing.step_tokens || sizing.ram_cache_bytes > 0 ||
         sizing.disk_cache_bytes > 0 || options.speeds || options.replicas > 0 ||
         options.max_num_seqs != defaults.max_num_seqs || options.rate_scale != defaults.rate_scale;
}

}  // namespace

std::vector<Argument> SimulationFlags::Arguments() {
  return Concatenate(
      {{{"--model", &model_, std::string("Simulate serving this model. ") + kSpecHelp}},
       sizing_.Arguments(),
       {{"--speed", &speeds_,
         "TOKENS,PREFILL,DECODE: one user's measured tokens a second with a prompt of that length. "
         "Give two, in place of the card's speed"},
        {"--ttft-target", DurationValue{&ttft_target_},
         "Also find the smallest memory for KV at which the p95 TTFT is within this"},
        {"--replicas", IntegerValue{&options_.replicas, 1, sim::kMaxReplicas},
         "Servers with that hardware, under random and prefix-aware routing"},
        {"--shared-cache", ByteSizeValue{&shared_bytes_},
         "The size of a tier that replicas share (default with several: four times their pools)"},
        {"--ram-bandwidth", ByteSizeValue{&ram_rate_},
         "Bytes a second between a card and the RAM cache (default: 10GB)"},
        {"--disk-bandwidth", ByteSizeValue{&disk_rate_}, "For the disk cache (default: 3GB)"},
        {"--shared-bandwidth", ByteSizeValue{&shared_rate_},
         "Between a replica and the shared tier (default: 3GB)"},
        {"--rate-scale", NumberValue{&options_.rate_scale, 1e-6, 1e6},
         "Requests arrive this many times as fast as in the trace"},
        {"--max-num-seqs", IntegerValue{&options_.max_num_seqs, 1, 1024},
         "The most requests that run at once on a replica"},
        {"--max-num-batched-tokens", IntegerValue{&options_.sizing.step_tokens, 1, 16384},
         "The most tokens in one step"},
        {"--kv-block-size", IntegerValue{&block_tokens_, 16, 256},
         "Tokens in a simulated KV block (default: the trace's, up to 256)"}}});
}

Result<std::optional<sim::Study>> SimulationFlags::Run(const Trace& trace) const {
  const Result<sim::DeploymentOptions> options = Options(trace);
  if (!options) return Fail(options.error());
  if (model_.empty()) {
    if (!AsksForSimulation(*options) && ttft_target_.count() == 0 && block_tokens_ == 0 &&
        !shared_bytes_ && !ram_rate_ && !disk_rate_ && !shared_rate_) {
      return std::nullopt;
    }
    return Fail(ErrorCode::kInvalidArgument,
                "the flags for hardware, tiers, scheduling, replicas and a target need --model");
  }
  const std::optional<Seconds> target =
      ttft_target_.count() > 0 ? std::optional<Seconds>(ttft_target_) : std::nullopt;
  return FindSpec(model_)
      .and_then([&](const plan::ModelSpec& model) { return sim::MakeDeployment(model, *options); })
      .and_then([&](const sim::Deployment& made) { return sim::RunStudy(trace, made, target); });
}

Result<sim::DeploymentOptions> SimulationFlags::Options(const Trace& trace) const {
  sim::DeploymentOptions options = options_;
  options.sizing.block_tokens =
      block_tokens_ > 0
          ? block_tokens_
          : std::clamp<int32_t>(std::bit_floor<uint32_t>(trace.block_tokens), 16, 256);
  options.shared_cache_bytes = shared_bytes_.value_or(0);
  sim::Bandwidths& rates = options.bandwidths;
  rates = {ram_rate_.value_or(rates.ram_bytes_per_second),
           disk_rate_.value_or(rates.disk_bytes_per_second),
           shared_rate_.value_or(rates.shared_bytes_per_second)};
  if (!speeds_.empty()) {
    const auto speeds = ReadSpeeds(speeds_);
    if (!speeds) return Fail(speeds.error());
    options.speeds = *speeds;
  }
  return sizing_.Apply(options.sizing).map([&] { return options; });
}

}  // namespace kvkeep
