#include "lib/plan/restore.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace kvkeep::plan {
namespace {

// A prefill expands a latent into each head's key and value, of 192 and 128 in DeepSeek's family.
constexpr int32_t kExpandedLatentDims = 320;

class RestoreTimer {
 public:
  explicit RestoreTimer(const Plan& plan)
      : plan_(plan),
        card_(FootprintOf(plan, plan.options.format, plan.hardware.tensor_parallel_size).value()) {
    if (plan.hardware.gpu && plan.model.weights) {
      flops_per_second_ = plan.hardware.tensor_parallel_size * kShareOfPeakFlops *
                          plan.hardware.gpu->teraflops * 1e12;
    }
  }

  RestoreEstimate Estimate() const {
    const int32_t tokens = plan_.options.context_tokens;
    const RestoreRates& rates = plan_.options.rates;
    const auto disk_rate =
        static_cast<int64_t>(std::ceil(kShareOfDiskRate * static_cast<double>(rates.disk)));
    // The disk reads one value while the cipher opens another, so the slower sets the pace.
    RestoreEstimate estimate{
        .bytes = StoredBytes(tokens),
        .flops_per_second = flops_per_second_,
        .sources = {Source("engine_ram", "From the engine's RAM", std::nullopt),
                    Source("store_ram", "From the store's RAM", rates.cipher),
                    Source("disk", "From disk", std::min(disk_rate, rates.cipher))}};
    if (!flops_per_second_) return estimate;
    estimate.recompute_seconds = Recompute(tokens);
    if (Restore(tokens, rates.cipher) < Recompute(tokens)) {
      const double spare = Recompute(tokens) - kStoreLatencySeconds - Restore(tokens, std::nullopt);
      estimate.break_even_disk_rate =
          std::llround(static_cast<double>(estimate.bytes) / spare / kShareOfDiskRate);
    }
    return estimate;
  }

 private:
  int64_t StoredBytes(int32_t tokens) const {
    return card_.ContentBytes(tokens) * StoredShares(plan_);
  }

  double Recompute(int32_t tokens) const {
    return PrefillFlops(plan_.model, tokens) / *flops_per_second_;
  }

  // The store fills the engine's RAM first, and only then do all cards copy their shares at once.
  double Restore(int32_t tokens, std::optional<int64_t> store_rate) const {
    const auto seconds = [](int64_t bytes, int64_t rate) {
      return static_cast<double>(bytes) / static_cast<double>(rate);
    };
    return seconds(card_.ContentBytes(tokens), plan_.options.rates.ram) +
           (store_rate ? kStoreLatencySeconds + seconds(StoredBytes(tokens), *store_rate) : 0);
  }

  RestoreSource Source(std::string_view id, std::string_view label,
                       std::optional<int64_t> store_rate) const {
    const int32_t context = plan_.options.context_tokens;
    RestoreSource source{.id = id, .label = label, .seconds = Restore(context, store_rate)};
    if (!flops_per_second_) return source;
    const auto loses = [&](int32_t tokens) {
      return Restore(tokens, store_rate) >= Recompute(tokens);
    };
    source.beats_recompute = !loses(context);
    // A further token costs a prefill no less than the last did, and a restore no more, so the
    // two times cross once.
    const int32_t longest =
        plan_.model.max_context > 0 ? plan_.model.max_context : kMaxContextTokens;
    const auto lengths = std::views::iota(1, std::max(context, longest) + 1);
    const auto first = std::ranges::partition_point(lengths, loses);
    if (first != lengths.end()) source.break_even_tokens = *first;
    return source;
  }

  const Plan& plan_;
  const Footprint card_;
  std::optional<double> flops_per_second_;
};

}  // namespace

RestoreEstimate EstimateRestore(const Plan& plan) { return RestoreTimer(plan).Estimate(); }

double PrefillFlops(const ModelSpec& model, int32_t tokens) {
  double flops = 2.0 * static_cast<double>(model.weights->active_parameters) * tokens;
  // Sparse attention sees few keys. To leave it out errs in favour of recomputing.
  if (!model.side_caches.empty()) return flops;
  for (const LayerShape& layer : model.layers) {
    const int32_t dims = layer.key_dim + layer.value_dim;
    flops += 2.0 * model.query_heads * PairsBefore(layer.span, tokens) *
             (layer.value_in_key ? std::min(dims, kExpandedLatentDims) : dims);
  }
  return flops;
}

double PairsBefore(AttentionSpan span, int32_t end) {
  const auto triangle = [](double side) { return side * (side + 1) / 2; };
  if (span.kind == AttentionSpan::Kind::kFull || end <= span.tokens) return triangle(end);
  if (span.kind == AttentionSpan::Kind::kSliding) {
    return triangle(span.tokens) + 1.0 * (end - span.tokens) * span.tokens;
  }
  const int32_t whole_chunks = end / span.tokens;
  return whole_chunks * triangle(span.tokens) + triangle(end % span.tokens);
}

int32_t StoredShares(const Plan& plan) {
  return plan.model.stores_latent() ? 1 : plan.hardware.tensor_parallel_size;
}

}  // namespace kvkeep::plan
