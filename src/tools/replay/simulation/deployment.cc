#include "tools/replay/simulation/deployment.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "lib/plan/plan.h"

namespace kvkeep::sim {
namespace {

constexpr int64_t kMinBytesPerSecond = 1'000'000;

Result<int32_t> CountReplicas(const plan::Hardware& hardware, int32_t wanted) {
  if (wanted > 0 && hardware.replicas > 1 && wanted != hardware.replicas) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("--gpus and --tensor-parallel-size make {} replicas, but --replicas is "
                            "{}",
                            hardware.replicas, wanted));
  }
  const int32_t replicas = std::max(wanted, hardware.replicas);
  if (replicas > kMaxReplicas) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("at most {} replicas can be simulated", kMaxReplicas));
  }
  return replicas;
}

Status CheckDeployable(const plan::Plan& plan, const DeploymentOptions& options) {
  const auto refuse = [](const char* message) {
    return Fail(ErrorCode::kInvalidArgument, message);
  };
  if (plan.model.recurrent_layers > 0) {
    return refuse(
        "the engine does not run models with recurrent layers, so it cannot simulate one");
  }
  if (!plan.model.side_caches.empty()) {
    return refuse("the engine does not run sparse attention, so it cannot simulate this model");
  }
  if (!plan.hardware.pool_bytes) return refuse("give --gpu, --gpu-memory or --kv-cache-memory");
  if (!plan.hardware.gpu && !options.speeds) {
    return refuse("give --gpu, or --speed for two lengths of prompt, to say how long a step takes");
  }
  if (plan.hardware.pool_bytes == 0 && !options.sizing.hardware.kv_cache_bytes) {
    return refuse("the weights leave no memory for KV; raise --tensor-parallel-size");
  }
  const Bandwidths& rates = options.bandwidths;
  if (std::min({rates.ram_bytes_per_second, rates.disk_bytes_per_second,
                rates.shared_bytes_per_second}) < kMinBytesPerSecond) {
    return refuse("a tier's bandwidth must be at least 1MB, which is a size for each second");
  }
  return {};
}

}  // namespace

Result<Deployment> MakeDeployment(const plan::ModelSpec& model, const DeploymentOptions& options) {
  plan::PlanOptions sizing = options.sizing;
  plan::HardwareOptions& given = sizing.hardware;
  // A plan takes cards or a pool. Here the cards give the speed, and a pool may still be named.
  const bool has_cards = !given.gpu.empty() || given.gpu_memory_bytes;
  const std::optional<int64_t> own_pool_bytes =
      has_cards ? std::exchange(given.kv_cache_bytes, std::nullopt) : std::nullopt;
  const Result<plan::Plan> plan = plan::MakePlan(model, sizing);
  if (!plan) return Fail(plan.error());
  const plan::Hardware& hardware = plan->hardware;
  const Result<int32_t> replicas = CheckDeployable(*plan, options).and_then([&] {
    return CountReplicas(hardware, options.replicas);
  });
  if (!replicas) return Fail(replicas.error());

  const int32_t cards = hardware.tensor_parallel_size;
  const Layout whole = plan::FootprintOf(*plan, sizing.format, 1)->layout();
  const Layout card = plan::FootprintOf(*plan, sizing.format, cards)->layout();
  const Result<CostModel> cost = options.speeds
                                     ? FitCostModel(whole, sizing.step_tokens, *options.speeds)
                                     : CardCostModel(model, hardware, card);
  if (!cost) return Fail(cost.error());
  return Deployment{
      .layout = whole,
      .pool_row_bytes = card.RowBytes() * cards,
      .max_context = model.max_context > 0 ? model.max_context : plan::kMaxContextTokens,
      .step_tokens = sizing.step_tokens,
      .max_num_seqs = options.max_num_seqs,
      .replicas = *replicas,
      .cards = cards,
      .pool_bytes = own_pool_bytes.value_or(*hardware.pool_bytes * cards),
      .ram_bytes = sizing.ram_cache_bytes / *replicas,
      .disk_bytes = sizing.disk_cache_bytes / *replicas,
      .shared_bytes = options.shared_cache_bytes,
      .bandwidths = options.bandwidths,
      .cost = *cost,
      .cost_is_measured = options.speeds.has_value(),
      .rate_scale = options.rate_scale};
}

}  // namespace kvkeep::sim
