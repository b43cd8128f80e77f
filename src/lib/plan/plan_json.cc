#include "lib/plan/plan_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "lib/plan/restore.h"

namespace kvkeep::plan {
namespace {

constexpr int kPlanFormatVersion = 1;

template <typename T>
Json NullUnless(bool known, const T& value) {
  return known ? Json(value) : Json();
}

Json CardsJson(const CardsNeeded& needed) {
  const bool fits = needed.cards() > 0;
  return {{"gpu", NullUnless(!needed.gpu.empty(), needed.gpu)},
          {"gpu_memory_bytes", needed.card_bytes},
          {"gpus", NullUnless(fits, needed.cards())},
          {"tensor_parallel_size", NullUnless(fits, needed.tensor_parallel_size)},
          {"replicas", NullUnless(fits, needed.replicas)}};
}

Json AlternativeJson(const Alternative& alternative) {
  return {{"id", alternative.id},
          {"label", alternative.label},
          {"example", alternative.is_example},
          {"tier_bytes", alternative.tier_bytes},
          {"bytes_per_user", alternative.bytes_per_user},
          {"max_users", OrNull(alternative.running_users)},
          {"kept_users", OrNull(alternative.kept_users)}};
}

Json RestoreJson(const Plan& plan) {
  const RestoreEstimate estimate = EstimateRestore(plan);
  const RestoreRates& rates = plan.options.rates;
  Json json = {{"tokens", plan.options.context_tokens},
               {"tensor_parallel_size", plan.hardware.tensor_parallel_size},
               {"bytes", estimate.bytes},
               {"recompute_seconds", OrNull(estimate.recompute_seconds)},
               {"break_even_disk_bandwidth", OrNull(estimate.break_even_disk_rate)},
               {"sources", Json::array()},
               {"assumptions",
                {{"ram_bandwidth", rates.ram},
                 {"cipher_bandwidth", rates.cipher},
                 {"disk_bandwidth", rates.disk},
                 {"share_of_disk_bandwidth", kShareOfDiskRate},
                 {"store_latency_seconds", kStoreLatencySeconds},
                 {"share_of_peak_flops", kShareOfPeakFlops},
                 {"prefill_flops_per_second", OrNull(estimate.flops_per_second)}}}};
  for (const RestoreSource& source : estimate.sources) {
    json["sources"].push_back({{"id", source.id},
                               {"label", source.label},
                               {"seconds", source.seconds},
                               {"beats_recompute", OrNull(source.beats_recompute)},
                               {"break_even_tokens", OrNull(source.break_even_tokens)}});
  }
  return json;
}

}  // namespace

Json ToJson(const Plan& plan, SizeUnits units) {
  const std::optional<Plan> enlarged = EnlargeToFit(plan);
  const ModelSpec& model = plan.model;
  const Hardware& hardware = plan.hardware;
  const bool has_cards = hardware.card_bytes > 0;
  const bool has_memory = plan.capacity.has_value();
  const Capacity capacity = plan.capacity.value_or(Capacity());
  const int64_t gpus = hardware.cards();
  const int64_t gpus_needed = has_cards ? plan.cards_needed.front().cards() : 0;
  const int32_t model_limit = model.max_context > 0 ? model.max_context : kMaxContextTokens;
  Json json = {
      {"version", kPlanFormatVersion},
      {"verdict", Verdict(plan, enlarged, units)},
      {"fits", NullUnless(has_memory, !plan.falls_short())},
      {"architecture", model.architecture},
      {"layers", DescribeLayers(model)},
      {"parameters", model.weights ? Json(model.weights->parameters) : Json()},
      {"model_max_context", NullUnless(model.max_context > 0, model.max_context)},
      {"kv_cache_dtype", KvFormatName(plan.options.format)},
      {"block_size", plan.options.block_tokens},
      {"context", plan.options.context_tokens},
      {"users", plan.options.users},
      {"shared_prefix", plan.options.shared_prefix_tokens},
      {"bytes_per_token", plan.bytes_per_token},
      {"bytes_per_token_past_window", plan.bytes_per_token_past_window},
      {"bytes_per_token_per_gpu", plan.bytes_per_token_per_gpu},
      {"state_bytes_per_user", plan.state_bytes_per_user},
      {"checkpoint_bytes", NullUnless(model.is_recurrent(), plan.checkpoint_bytes)},
      {"bytes_per_user", plan.bytes_per_user},
      {"allocated_bytes_per_user", plan.allocated_bytes_per_user},
      {"total_bytes", plan.total_bytes},
      {"weight_bytes", OrNull(hardware.weight_bytes)},
      {"gpu", hardware.gpu ? Json(hardware.gpu->name) : Json()},
      {"gpu_memory_bytes", NullUnless(has_cards, hardware.card_bytes)},
      {"gpus", gpus},
      {"tensor_parallel_size", hardware.tensor_parallel_size},
      {"replicas", hardware.replicas},
      {"kv_cache_bytes", NullUnless(has_memory, hardware.pool_bytes.value_or(0) * gpus)},
      {"kv_cache_bytes_per_gpu", OrNull(hardware.pool_bytes)},
      {"max_users", NullUnless(has_memory, capacity.max_users)},
      {"users_at_watermark", NullUnless(has_memory, capacity.users_at_watermark)},
      {"longest_context", NullUnless(has_memory, std::min(capacity.longest_context, model_limit))},
      {"longest_context_in_memory", NullUnless(has_memory, capacity.longest_context)},
      {"gpus_needed", NullUnless(gpus_needed > 0, gpus_needed)},
      {"cards", Json::array()},
      {"alternatives", Json::array()},
      {"restore", RestoreJson(enlarged ? *enlarged : plan)},
      {"notes", plan.notes}};
  for (const CardsNeeded& needed : plan.cards_needed) json["cards"].push_back(CardsJson(needed));
  for (const Alternative& alternative : plan.alternatives) {
    json["alternatives"].push_back(AlternativeJson(alternative));
  }
  return json;
}

std::string ToJsonText(const Plan& plan) { return ToText(ToJson(plan)); }

}  // namespace kvkeep::plan
