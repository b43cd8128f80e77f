#include "tools/replay/simulation/deployment.h"

#include <fmt/format.h>

#include <algorithm>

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

// With the pool that was named, if one was.
Result<plan::Plan> PlanToSimulate(const plan::ModelSpec& model, plan::PlanOptions sizing) {
  if (!model.side_caches.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "the engine does not run sparse attention, so it cannot simulate this model");
  }
  plan::HardwareOptions& given = sizing.hardware;
  // A plan takes cards or a pool. Here the cards give the speed, and a pool may still be named.
  const std::optional<int64_t> named_bytes = given.kv_cache_bytes;
  if (!given.gpu.empty() || given.gpu_memory_bytes) given.kv_cache_bytes.reset();
  Result<plan::Plan> plan = plan::MakePlan(model, sizing);
  if (!plan) return plan;
  plan->options.hardware.kv_cache_bytes = named_bytes;
  if (!plan->hardware.pool_bytes) {
    return Fail(ErrorCode::kInvalidArgument, "give --gpu, --gpu-memory or --kv-cache-memory");
  }
  if (plan->hardware.pool_bytes == 0 && !named_bytes) {
    return Fail(ErrorCode::kInvalidArgument,
                "the weights leave no memory for KV; raise --tensor-parallel-size");
  }
  return plan;
}

Pool PoolOf(const plan::Plan& plan) {
  const int32_t cards = plan.hardware.tensor_parallel_size;
  const std::optional<int64_t>& named_bytes = plan.options.hardware.kv_cache_bytes;
  const int32_t max_context = plan.model.max_context;
  return {.layout = plan::FootprintOf(plan, plan.options.format, cards)->layout(),
          .card_bytes = named_bytes ? *named_bytes / cards : *plan.hardware.pool_bytes,
          .cards = cards,
          .max_context = max_context > 0 ? max_context : plan::kMaxContextTokens,
          .step_tokens = plan.options.step_tokens};
}

Status CheckSpeeds(const plan::Plan& plan, const DeploymentOptions& options) {
  const auto refuse = [](const char* message) {
    return Fail(ErrorCode::kInvalidArgument, message);
  };
  if (!plan.hardware.gpu && !options.speeds) {
    return refuse("give --gpu, or --speed for two lengths of prompt, to say how long a step takes");
  }
  const Bandwidths& rates = options.bandwidths;
  if (std::min({rates.ram_bytes_per_second, rates.disk_bytes_per_second,
                rates.shared_bytes_per_second}) < kMinBytesPerSecond) {
    return refuse("a tier's bandwidth must be at least 1MB, which is a size for each second");
  }
  return {};
}

}  // namespace

Result<Pool> MakePool(const plan::ModelSpec& model, const plan::PlanOptions& sizing) {
  return PlanToSimulate(model, sizing).map(PoolOf);
}

Result<Deployment> MakeDeployment(const plan::ModelSpec& model, const DeploymentOptions& options) {
  const plan::PlanOptions& sizing = options.sizing;
  const Result<plan::Plan> plan = PlanToSimulate(model, sizing);
  if (!plan) return Fail(plan.error());
  const plan::Hardware& hardware = plan->hardware;
  const Result<int32_t> replicas = CheckSpeeds(*plan, options).and_then([&] {
    return CountReplicas(hardware, options.replicas);
  });
  if (!replicas) return Fail(replicas.error());

  const Pool pool = PoolOf(*plan);
  const Layout whole = plan::FootprintOf(*plan, sizing.format, 1)->layout();
  const Result<CostModel> cost = options.speeds
                                     ? FitCostModel(whole, sizing.step_tokens, *options.speeds)
                                     : CardCostModel(model, hardware, pool.layout);
  if (!cost) return Fail(cost.error());
  return Deployment{.layout = whole,
                    .pool_row_bytes = RowAndStateBytes(pool.layout) * pool.cards,
                    .max_context = pool.max_context,
                    .step_tokens = pool.step_tokens,
                    .max_num_seqs = options.max_num_seqs,
                    .replicas = *replicas,
                    .cards = pool.cards,
                    .pool_bytes = pool.card_bytes * pool.cards,
                    .ram_bytes = sizing.ram_cache_bytes / *replicas,
                    .disk_bytes = sizing.disk_cache_bytes / *replicas,
                    .shared_bytes = options.shared_cache_bytes,
                    .bandwidths = options.bandwidths,
                    .cost = *cost,
                    .cost_is_measured = options.speeds.has_value(),
                    .rate_scale = options.rate_scale};
}

}  // namespace kvkeep::sim
