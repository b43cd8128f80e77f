#include "tools/replay/simulation/cost_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lib/plan/restore.h"

namespace kvkeep::sim {
namespace {

using plan::kShareOfPeakFlops;
using plan::PairsBefore;

// Assumptions about a well-tuned server on cards.
constexpr double kShareOfPeakBandwidth = 0.7;
constexpr double kCardStepSeconds = 0.002;

// Reading costs by the keys that a step sees, and arithmetic by its pairs of a query and a key.
struct Attention {
  double keys = 0;
  double pairs = 0;
};

// The mean over the layers, by their size.
Attention AttentionOf(const Layout& layout, Work work) {
  const int32_t end = work.first_position + work.tokens;
  const auto row_bytes = static_cast<double>(layout.RowBytes());
  Attention attention;
  for (const LayerGroup& group : layout.groups()) {
    const double share = static_cast<double>(group.block_bytes) / row_bytes;
    attention.keys += share * (end - group.span.FirstVisible(work.first_position));
    attention.pairs +=
        share * (PairsBefore(group.span, end) - PairsBefore(group.span, work.first_position));
  }
  return attention;
}

// Solves `seconds = x * base + y * slope` for two samples. Noise may hide a small slope.
struct Sample {
  double x = 0;
  double y = 0;
  double seconds = 0;
};

std::pair<double, double> BaseAndSlope(const Sample& a, const Sample& b) {
  const double determinant = a.x * b.y - b.x * a.y;
  const double slope =
      determinant > 0 ? std::max((a.x * b.seconds - b.x * a.seconds) / determinant, 0.0) : 0;
  return {(a.seconds + b.seconds - slope * (a.y + b.y)) / (a.x + b.x), slope};
}

}  // namespace

Seconds CostModel::StepTime(const Layout& layout, std::span<const Work> step) const {
  double seconds = step_seconds;
  int32_t tokens = 0;
  for (const Work& work : step) {
    const Attention attention = AttentionOf(layout, work);
    seconds +=
        state_seconds + std::max(attention.keys * key_read_seconds, attention.pairs * pair_seconds);
    tokens += work.tokens;
  }
  // Each token picks its own experts, so a larger step reads more of the weights.
  const double share_read = 1 - std::pow(1 - active_share, tokens);
  return Seconds(seconds + std::max(share_read * weight_read_seconds, tokens * token_seconds));
}

Result<CostModel> FitCostModel(const Layout& layout, int32_t step_tokens,
                               std::array<Speed, 2> speeds) {
  std::ranges::sort(speeds, {}, &Speed::prompt_tokens);
  const auto& [shorter, longer] = speeds;
  if (shorter.prompt_tokens > longer.prompt_tokens / 2) {
    return Fail(ErrorCode::kInvalidArgument,
                "one --speed must be for a prompt at least twice as long as the other's");
  }
  const auto decode = [&](const Speed& speed) {
    return Sample{1, AttentionOf(layout, {speed.prompt_tokens, 1}).keys,
                  1 / speed.decode_tokens_per_second};
  };
  const std::pair<double, double> decoding = BaseAndSlope(decode(shorter), decode(longer));
  // A step of one token is then known, so a prefill tells what its steps' further tokens cost.
  const auto prefill = [&](const Speed& speed) {
    const double steps = std::ceil(1.0 * speed.prompt_tokens / step_tokens);
    return Sample{speed.prompt_tokens - steps, AttentionOf(layout, {0, speed.prompt_tokens}).pairs,
                  speed.prompt_tokens / speed.prefill_tokens_per_second - steps * decoding.first};
  };
  const auto [token_seconds, pair_seconds] = BaseAndSlope(prefill(shorter), prefill(longer));
  if (!(decoding.first > 0 && token_seconds > 0 && std::isfinite(token_seconds))) {
    return Fail(ErrorCode::kInvalidArgument,
                "no machine has both of these --speed values; each is a prompt's tokens, then "
                "prefill and decode in tokens a second, such as 512,580,97");
  }
  return CostModel{.step_seconds = std::max(decoding.first - token_seconds, 0.0),
                   .token_seconds = token_seconds,
                   .key_read_seconds = decoding.second,
                   .pair_seconds = pair_seconds};
}

Result<CostModel> CardCostModel(const plan::ModelSpec& model, const plan::Hardware& hardware,
                                const Layout& card) {
  if (!model.weights) {
    return Fail(ErrorCode::kInvalidArgument, "give --speed: " + model.weights.error().message);
  }
  const double cards = hardware.tensor_parallel_size;
  const double flops = cards * kShareOfPeakFlops * hardware.gpu->teraflops * 1e12;
  const double card_bytes_per_second =
      kShareOfPeakBandwidth * hardware.gpu->gigabytes_per_second * 1e9;
  double pair_flops = 0;
  for (const LayerShape& layer : model.layers) {
    pair_flops += 2.0 * model.query_heads * (layer.key_dim + layer.value_dim);
  }
  const auto active = static_cast<double>(model.weights->active_parameters);
  return CostModel{
      .step_seconds = kCardStepSeconds,
      .weight_read_seconds =
          static_cast<double>(*hardware.weight_bytes) / cards / card_bytes_per_second,
      .active_share = active / std::max<double>(model.weights->parameters, 1),
      .token_seconds = 2 * active / flops,
      .key_read_seconds =
          static_cast<double>(card.RowBytes()) / card.block_tokens() / card_bytes_per_second,
      .pair_seconds = pair_flops / flops,
      .state_seconds = 2 * static_cast<double>(card.StateBytes()) / card_bytes_per_second};
}

}  // namespace kvkeep::sim
