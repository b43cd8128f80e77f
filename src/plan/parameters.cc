#include "plan/parameters.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "base/to_lower.h"

namespace kvkeep::plan {
namespace {

constexpr int64_t kMaxWidth = 1 << 24;
constexpr double kMaxParameters = 1e15;

// Counts are doubles, which cannot overflow and are exact far beyond any real model.
class ParameterCounter {
 public:
  ParameterCounter(ConfigFields& config, const ModelSpec& model)
      : config_(config), model_(model), width_(Size("hidden_size")) {}

  double Embedding() { return Size("vocab_size") * width_; }
  double Norm() const { return width_; }

  double Attention() {
    const LayerShape& shape = model_.layers.front();
    const double heads = model_.query_heads;
    if (!shape.value_in_key) {
      // The hybrids of Qwen gate their attention, with a second matrix like the queries'.
      const double queries = model_.recurrent_layers > 0 && Has("linear_key_head_dim") ? 2 : 1;
      return width_ * (heads * (queries * shape.key_dim + shape.value_dim) +
                       shape.kv_heads * (shape.key_dim + shape.value_dim));
    }
    const double plain = Size("qk_nope_head_dim");
    const double values = Size("v_head_dim");
    const double queries = heads * (plain + shape.key_dim - shape.value_dim);
    const double rank = SizeOr("q_lora_rank", 0);
    return (rank > 0 ? rank * (width_ + queries) : width_ * queries) + width_ * shape.key_dim +
           shape.value_dim * heads * (plain + values) + heads * values * width_;
  }

  double Recurrent() {
    if (Has("mamba_d_state")) {
      const double inner = Size("mamba_expand") * width_;
      const double rank = std::ceil(width_ / 16);
      return inner * (3 * width_ + 2 * rank + 3 * Size("mamba_d_state"));
    }
    const double heads = Size("linear_num_value_heads");
    return width_ * (2 * Size("linear_num_key_heads") * Size("linear_key_head_dim") +
                     heads * (3 * Size("linear_value_head_dim") + 2));
  }

  struct FeedForwardCount {
    double always = 0;  // What every token goes through.
    double experts = 0;
    double chosen_experts = 0;
  };

  FeedForwardCount FeedForwardOf(int64_t layer) {
    if (config_.family()->feed_forward == FeedForward::kPlain) {
      return {2 * width_ * SizeOr("intermediate_size", 4 * width_)};
    }
    const double experts = SizeOr("num_local_experts", 1);
    if (experts <= 1 || !HasExperts(layer)) {
      return {3 * width_ *
              Size(Has("intermediate_size_mlp") ? "intermediate_size_mlp" : "intermediate_size")};
    }
    const double inner =
        Size(Has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size");
    const double shared =
        SizeOr("shared_expert_intermediate_size", SizeOr("n_shared_experts", 0) * inner);
    return {.always = width_ * (3 * shared + experts),
            .experts = 3 * width_ * inner * experts,
            .chosen_experts = 3 * width_ * inner * Size("num_experts_per_tok")};
  }

 private:
  bool Has(const char* key) { return config_[key].present(); }
  double Size(const char* key) { return config_.RequiredCount(key, kMaxWidth); }
  double SizeOr(const char* key, double otherwise) {
    const std::optional<int64_t> size = config_.Count(key, kMaxWidth, 0);
    return size ? *size : otherwise;
  }

  bool HasExperts(int64_t layer) {
    if (const auto period = config_.Count("expert_layer_period", kMaxLayers)) {
      return layer % *period == config_.RequiredCount("expert_layer_offset", kMaxLayers, 0);
    }
    return layer >= config_.Count("first_k_dense_replace", kMaxLayers, 0).value_or(0) &&
           (layer + 1) % config_.Count("decoder_sparse_step", kMaxLayers).value_or(1) == 0 &&
           !config_.LayerIndices("mlp_only_layers").contains(layer);
  }

  ConfigFields& config_;
  const ModelSpec& model_;
  const double width_;
};

// The bits of a quantised weight, if the method is known.
std::optional<int64_t> QuantisedBits(const Field& settings, const std::string& method) {
  if (method.ends_with("fp8") || settings["load_in_8bit"].Bool() == true) return 8;
  if (method == "mxfp4" || settings["load_in_4bit"].Bool() == true) return 4;
  if (const auto bits = settings["bits"].Integer(1, 16)) return bits;
  return settings["config_groups"]["group_0"]["weights"]["num_bits"].Integer(1, 16);
}

// Servers load an unquantised checkpoint at 16 bits, even one that is stored at 32. Embeddings are
// never quantised, MXFP4 is for experts only, and scales add a quarter of a bit to a small type.
double PublishedBytes(const Json& document, double all, double embeddings, double experts) {
  const Field settings = Field(document)["quantization_config"];
  if (!settings.present()) return 2 * all;
  const std::string method = ToLower(settings["quant_method"].String().value_or(""));
  const std::optional<int64_t> bits = QuantisedBits(settings, method);
  if (!bits) return 0;
  const double quantised = method == "mxfp4" ? experts : all - embeddings;
  return 2 * (all - quantised) + quantised * (*bits + (*bits < 8 ? 0.25 : 0)) / 8;
}

}  // namespace

Result<Weights> CountWeights(const Json& document, const ModelSpec& model,
                             const std::vector<LayerKind>& kinds) {
  ConfigFields config(document);
  if (config.family() == nullptr || config.family()->feed_forward == FeedForward::kUncounted) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("The weights of the model_type {:?} cannot be counted from a config.",
                            config.model_type()));
  }
  ParameterCounter counter(config, model);
  const double embedding = counter.Embedding();
  const double embeddings = embedding * (config["tie_word_embeddings"].Bool() == true ? 1 : 2);
  double always = counter.Norm();
  double experts = 0;
  double chosen_experts = 0;
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    const auto feed_forward = counter.FeedForwardOf(static_cast<int64_t>(layer));
    always += 2 * counter.Norm() + feed_forward.always +
              (kinds[layer] == LayerKind::kRecurrent ? counter.Recurrent() : counter.Attention());
    experts += feed_forward.experts;
    chosen_experts += std::min(feed_forward.chosen_experts, feed_forward.experts);
  }
  const double all = embeddings + always + experts;
  if (all > kMaxParameters) {
    config.Reject("has more parameters than any model", ErrorCode::kInvalidArgument);
  }
  return config.status().map([&] {
    return Weights{.parameters = std::llround(all),
                   .active_parameters = std::llround(embedding + always + chosen_experts),
                   .bytes = std::llround(PublishedBytes(document, all, embeddings, experts))};
  });
}

}  // namespace kvkeep::plan
