#include "lib/plan/matrices.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace kvkeep::plan {
namespace {

constexpr int64_t kMaxWidth = 1 << 24;
constexpr double kMaxParameters = 1e15;

// What a family's checkpoints call the parts of a layer, where that is not as in DeepSeek-V3.
struct PartNames {
  std::string_view model_type;  // Its start.
  std::string_view root = "model.";
  std::string_view attention = "self_attn";
  std::string_view recurrent = "mamba";
  std::string_view dense = "mlp";
  std::string_view experts = "mlp.experts";
  std::string_view router = "mlp.gate";
  std::string_view shared = "mlp.shared_experts";
  bool numbers_projections = false;  // An expert has w1, w3 and w2.
};

constexpr PartNames LikeMixtral(std::string_view model_type) {
  return {.model_type = model_type,
          .experts = "block_sparse_moe.experts",
          .router = "block_sparse_moe.gate",
          .shared = "block_sparse_moe.shared_experts",
          .numbers_projections = true};
}

constexpr PartNames LikeLlama4(std::string_view model_type) {
  return {.model_type = model_type,
          .dense = "feed_forward",
          .experts = "feed_forward.experts",
          .router = "feed_forward.router",
          .shared = "feed_forward.shared_expert"};
}

constexpr PartNames LikeDeepSeekV4(std::string_view model_type) {
  return {.model_type = model_type,
          .root = "",
          .attention = "attn",
          .experts = "ffn.experts",
          .router = "ffn.gate",
          .shared = "ffn.shared_experts",
          .numbers_projections = true};
}

constexpr auto kPartNames = std::to_array<PartNames>(
    {LikeMixtral("mixtral"),
     LikeMixtral("phimoe"),
     LikeMixtral("minimax"),
     LikeMixtral("kimi_linear"),
     LikeLlama4("llama4"),
     LikeLlama4("jamba"),
     LikeDeepSeekV4("deepseek_v4"),
     LikeDeepSeekV4("deepseek_ref"),
     {.model_type = "qwen", .shared = "mlp.shared_expert"},
     {.model_type = "gpt_oss", .router = "mlp.router"},
     {.model_type = "gemma4", .experts = "experts", .router = "router.proj"},
     {.model_type = "step3", .experts = "moe", .router = "moe.gate", .shared = "share_expert"},
     {.model_type = "bamba", .dense = "feed_forward"},
     {.model_type = "falcon_h1", .dense = "feed_forward"},
     {.model_type = "granitemoehybrid",
      .dense = "shared_mlp",
      .experts = "block_sparse_moe",
      .router = "block_sparse_moe.router.layer",
      .shared = "shared_mlp"},
     {.model_type = "lfm2",
      .recurrent = "conv",
      .dense = "feed_forward",
      .experts = "feed_forward.experts",
      .router = "feed_forward.gate",
      .numbers_projections = true},
     {.model_type = "mamba", .root = "backbone.", .recurrent = "mixer"},
     {.model_type = "falcon_mamba", .root = "backbone.", .recurrent = "mixer"},
     {.model_type = "nemotron_h",
      .root = "backbone.",
      .attention = "mixer",
      .recurrent = "mixer",
      .dense = "mixer",
      .experts = "mixer.experts",
      .router = "mixer.gate",
      .shared = "mixer.shared_experts"},
     // Matches any other, so the search always finds one.
     {.model_type = ""}});

// Walks the layers as transformers would build them. A fault is left in the config.
class MatrixLister {
 public:
  explicit MatrixLister(ConfigFields& config)
      : config_(config),
        names_(*std::ranges::find_if(
            kPartNames,
            [&](const auto& names) { return config.model_type().starts_with(names.model_type); })),
        feed_forward_(config.family()->feed_forward),
        width_(Size("hidden_size")),
        dense_layers_(config.LayerIndices("mlp_only_layers")) {}

  Matrices List(const std::vector<DecoderLayer>& layers, bool head_is_tied) && {
    const double vocabulary = Size("vocab_size");
    matrices_.push_back(
        {"", "embed_tokens", MatrixRole::kEmbedding, vocabulary, width_, 1, head_is_tied ? 1 : 0});
    if (!head_is_tied) Add("lm_head", vocabulary, width_, MatrixRole::kHead);
    Add("norm", 1, width_, MatrixRole::kExact);
    // Gemma 4 has a second embedding, with a slice for each layer.
    if (const double inputs = SizeOr("hidden_size_per_layer_input", 0) * std::ssize(layers);
        inputs > 0) {
      matrices_.push_back({"", "embed_tokens_per_layer", MatrixRole::kEmbedding,
                           Size("vocab_size_per_layer_input"), inputs, 1, 0});
      Add("per_layer_model_projection", inputs, width_);
    }
    for (const DecoderLayer& layer : layers) {
      AddLayer(layer);
      ++layer_;
    }
    std::vector<std::string_view> roots;
    if (config_.is_nested()) roots = {"model.language_model.", "language_model.model."};
    roots.push_back(names_.root);
    if (names_.root != "model.") roots.emplace_back("model.");
    return {std::move(roots), std::move(matrices_)};
  }

 private:
  bool Has(const char* key) { return config_[key].present(); }
  bool IsSet(const char* key) { return config_[key].Bool() == true; }
  double Size(const char* key) { return config_.RequiredCount(key, kMaxWidth); }
  double SizeOr(const char* key, double otherwise) {
    const std::optional<int64_t> size = config_.Count(key, kMaxWidth, 0);
    return size ? *size : otherwise;
  }

  // The part of the current layer that the next matrices belong to.
  void Enter(std::string_view part, std::string_view below = "") {
    parent_ = fmt::format("layers.{}{}{}{}", layer_, part.empty() ? "" : ".", part, below);
  }
  void Add(std::string_view name, double outputs, double inputs,
           MatrixRole role = MatrixRole::kLinear) {
    matrices_.push_back({parent_, name, role, outputs, inputs});
  }

  void AddLayer(const DecoderLayer& layer) {
    const bool has_one_part = feed_forward_ == FeedForward::kOwnLayers;
    Enter("");
    Add("norms", has_one_part ? 1 : 2, width_, MatrixRole::kExact);
    // DeepSeek-V4's hyper-connections, which mix several residual streams.
    if (const double streams = SizeOr("hc_mult", 0); streams > 0) {
      Add("hc", 2 * (2 + streams) * streams, streams * width_, MatrixRole::kExact);
    }
    if (const double inputs = SizeOr("hidden_size_per_layer_input", 0); inputs > 0) {
      Add("per_layer_input_gate", inputs, width_);
      Add("per_layer_projection", width_, inputs);
    }
    if (layer.state) AddRecurrent(*layer.state);
    if (layer.attends()) AddAttention(layer);
    if (has_one_part && (layer.attends() || layer.state)) return;

    const bool has_experts = has_one_part ? layer.kind == LayerKind::kExperts : HasExperts();
    if (has_experts) AddExperts();
    // Gemma 4 has its experts beside the dense part.
    if (!has_experts || IsSet("enable_moe_block")) AddDense(layer);
  }

  void AddAttention(const DecoderLayer& layer) {
    Enter(names_.attention);
    if (Has("o_lora_rank")) {
      AddCompressedAttention(layer);
    } else if (layer.shape.value_in_key) {
      AddLatentAttention(layer);
    } else {
      AddPlainAttention(layer);
    }
    if (layer.index_dim == 0) return;
    Enter(names_.attention, ".indexer");
    Add("wq_b", 1.0 * layer.index_heads * layer.index_dim, SizeOr("q_lora_rank", width_));
    if (layer.shape.value_in_key) {
      Add("weights_proj", layer.index_heads, width_, MatrixRole::kExact);
    }
    if (layer.compress_ratio == 1) Add("wk", layer.index_dim, width_);
  }

  void AddPlainAttention(const DecoderLayer& layer) {
    const LayerShape& shape = layer.shape;
    const double heads = layer.query_heads;
    // The hybrids of Qwen gate their attention, with a second matrix like the queries'.
    Add("q_proj", (Has("linear_key_head_dim") ? 2 : 1) * heads * shape.key_dim, width_);
    if (!layer.borrows_kv) {
      Add("k_proj", 1.0 * shape.kv_heads * shape.key_dim, width_);
      if (layer.kind != LayerKind::kFull || !IsSet("attention_k_eq_v")) {
        Add("v_proj", 1.0 * shape.kv_heads * shape.value_dim, width_);
      }
    }
    if (IsSet("use_head_wise_attn_gate")) Add("g_proj", heads, width_);
    Add("o_proj", width_, heads * shape.value_dim);
  }

  // The latent's size is `value_dim`, and that of the key's RoPE part is the rest of `key_dim`.
  void AddLatentAttention(const DecoderLayer& layer) {
    const LayerShape& shape = layer.shape;
    const double heads = layer.query_heads;
    const double plain = Size("qk_nope_head_dim");
    const double values = Size("v_head_dim");
    const double queries = heads * (plain + shape.key_dim - shape.value_dim);
    if (const double rank = SizeOr("q_lora_rank", 0); rank > 0) {
      Add("q_a_proj", rank, width_);
      Add("q_b_proj", queries, rank);
    } else {
      Add("q_proj", queries, width_);
    }
    Add("kv_a_proj_with_mqa", shape.key_dim, width_);
    Add("kv_b_proj", heads * (plain + values), shape.value_dim);
    if (IsSet("mla_use_output_gate")) Add("g_proj", heads * values, width_);
    Add("o_proj", width_, heads * values);
  }

  // DeepSeek-V4's, whose output goes through a low rank in each group of heads.
  void AddCompressedAttention(const DecoderLayer& layer) {
    const double dim = layer.shape.key_dim;
    const double groups = Size("o_groups");
    const double ranks = groups * Size("o_lora_rank");
    Add("wq_a", Size("q_lora_rank"), width_);
    Add("wq_b", layer.query_heads * dim, Size("q_lora_rank"));
    Add("wkv", dim, width_);
    Add("wo_a", ranks, layer.query_heads * dim / groups);
    Add("wo_b", width_, ranks);
    if (layer.compress_ratio > 1) {
      Add("compressor", 2 * layer.compressor_groups() * (dim + layer.index_dim), width_,
          MatrixRole::kExact);
    }
  }

  void AddRecurrent(const RecurrentShape& state) {
    if (Has("mamba_d_state")) {
      AddMamba(state);
    } else if (Has("conv_L_cache")) {
      Enter(names_.recurrent);
      Add("in_proj", 3 * width_, width_);
      Add("out_proj", width_, width_);
    } else if (Has("linear_key_head_dim")) {
      const double heads = Size("linear_num_value_heads");
      Enter("linear_attn");
      Add("in_proj_qkv", state.conv_channels, width_);
      Add("in_proj_z", heads * Size("linear_value_head_dim"), width_);
      Add("in_proj_a", heads, width_);
      Add("in_proj_b", heads, width_);
      Add("out_proj", width_, heads * Size("linear_value_head_dim"));
    } else {
      AddDeltaAttention(state);
    }
    Add("conv1d", state.conv_channels, state.conv_kernel, MatrixRole::kExact);
  }

  void AddMamba(const RecurrentShape& state) {
    const double state_size = Size("mamba_d_state");
    const double inner = state.matrix_elements / state_size;
    Enter(names_.recurrent);
    const double heads = SizeOr("mamba_num_heads", SizeOr("mamba_n_heads", SizeOr("num_heads", 0)));
    Add("in_proj", inner + state.conv_channels + heads, width_);
    Add("out_proj", width_, inner);
    // Mamba 2 takes B, C and the time step from in_proj. Mamba 1 has projections for them.
    if (Has("mamba_n_groups")) return;
    const double usual = std::ceil(width_ / 16);
    const double rank =
        config_["mamba_dt_rank"].is_string() ? usual : SizeOr("mamba_dt_rank", usual);
    Add("x_proj", rank + 2 * state_size, inner);
    Add("dt_proj", inner, rank);
    Add("A_log", inner, state_size, MatrixRole::kExact);
  }

  // Kimi's. Its state is a square for each head.
  void AddDeltaAttention(const RecurrentShape& state) {
    const double inner = state.conv_channels / 3.0;
    const double dim = state.matrix_elements / inner;
    Enter(names_.attention);
    for (const char* name : {"q_proj", "k_proj", "v_proj"}) Add(name, inner, width_);
    Add("f_a_proj", dim, width_);
    Add("f_b_proj", inner, dim);
    Add("b_proj", inner / dim, width_);
    if (config_["linear_attn_config"]["use_full_rank_gate"].Bool() == true) {
      Add("g_proj", inner, width_);
    } else {
      Add("g_a_proj", dim, width_);
      Add("g_b_proj", inner, dim);
    }
    Add("o_proj", width_, inner);
  }

  void AddFeedForward(double width, double inner, bool is_numbered = false) {
    if (feed_forward_ == FeedForward::kGated) Add(is_numbered ? "w1" : "gate_proj", inner, width);
    Add(is_numbered ? "w3" : "up_proj", inner, width);
    Add(is_numbered ? "w2" : "down_proj", width, inner);
  }

  void AddDense(const DecoderLayer& layer) {
    Enter(names_.dense);
    if (Has("block_configs")) {
      AddSearchedBlock(config_.OfLayer("block_configs", layer_));
      return;
    }
    const bool is_doubled = layer.borrows_kv && IsSet("use_double_wide_mlp");
    AddFeedForward(width_, (is_doubled ? 2 : 1) * DenseWidth(), Has("conv_L_cache"));
  }

  double DenseWidth() {
    if (feed_forward_ == FeedForward::kPlain) return SizeOr("intermediate_size", 4 * width_);
    if (config_.model_type() == "granitemoehybrid") return Size("shared_expert_intermediate_size");
    if (Has("intermediate_size_mlp")) return Size("intermediate_size_mlp");
    const double stated = Size(Has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
    if (!IsSet("block_auto_adjust_ff_dim")) return stated;
    // LFM2 states the width for two matrices, and spreads it over its three.
    const double spread = std::floor(2 * stated / 3);
    const std::optional<double> factor = config_["block_ffn_dim_multiplier"].Number(0, 1024);
    if (!factor) return spread;
    const double unit = Size("block_multiple_of");
    return unit * std::ceil(std::floor(*factor * spread) / unit);
  }

  // Nemotron-NAS gives each layer a width of its own, and may put one matrix in place of a part.
  void AddSearchedBlock(const Field& block) {
    const Field ffn = block["ffn"];
    if (ffn["replace_with_linear"].Bool() == true) {
      Add("linear_mlp", width_, width_);
    } else if (const auto inner = ffn["intermediate_size"].Integer(0, kMaxWidth)) {
      AddFeedForward(width_, *inner);
    } else if (ffn["no_op"].Bool() != true) {
      const double multiple = ffn["ffn_mult"].Required().Number(0, 1024).value_or(0);
      AddFeedForward(width_, 256 * std::ceil(std::floor(2 * multiple * width_ / 3) / 256));
    }
    if (block["attention"]["replace_with_linear"].Bool() == true) {
      Enter(names_.attention);
      Add("linear_attn", width_, width_);
    }
  }

  void AddExperts() {
    const int64_t experts = config_.RequiredCount("num_local_experts", kMaxWidth);
    const int64_t chosen = config_.RequiredCount("num_experts_per_tok", kMaxWidth);
    const double inner =
        Size(Has("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size");
    Enter("");
    Add(names_.router, experts, width_, MatrixRole::kExact);

    // Experts may work in a narrower space than the model's.
    const double latent = SizeOr("moe_latent_size", 0);
    if (latent > 0) {
      const bool is_kimi = Has("routed_expert_hidden_size");
      Enter(names_.experts.substr(0, names_.experts.find('.')));
      Add(is_kimi ? "routed_expert_down_proj" : "fc1_latent_proj", latent, width_);
      Add(is_kimi ? "routed_expert_up_proj" : "fc2_latent_proj", width_, latent);
    }
    Enter(names_.experts);
    const size_t first = matrices_.size();
    AddFeedForward(latent > 0 ? latent : width_, inner, names_.numbers_projections);
    for (size_t i = first; i < matrices_.size(); ++i) {
      matrices_[i].role = MatrixRole::kExpert;
      matrices_[i].copies = experts;
      matrices_[i].active_copies = std::min(chosen, experts);
    }

    const double shared =
        SizeOr("shared_expert_intermediate_size", SizeOr("n_shared_experts", 0) * inner);
    Enter(names_.shared);
    if (shared > 0) AddFeedForward(width_, shared, names_.numbers_projections);
  }

  // Of the current layer. Families say so by a list, by a period, or by the first layers that are
  // dense.
  bool HasExperts() {
    if (SizeOr("num_local_experts", 1) <= 1 || config_["enable_moe_block"].Bool() == false) {
      return false;
    }
    if (Has("mlp_layer_types")) {
      return config_.OfLayer("mlp_layer_types", layer_).String() != "dense";
    }
    if (config_["moe_layer_freq"].is_array()) {
      return config_.OfLayer("moe_layer_freq", layer_).Integer(0, 1) == 1;
    }
    if (const Field list = config_["moe_layers_enum"]; list.is_string()) {
      std::string numbers = fmt::format(",{},", list.String(size_t{8} * kMaxLayers).value_or(""));
      std::erase(numbers, ' ');
      return numbers.find(fmt::format(",{},", layer_)) != std::string::npos;
    }
    if (const auto period = config_.Count("expert_layer_period", kMaxLayers)) {
      return layer_ % *period == config_.RequiredCount("expert_layer_offset", kMaxLayers, 0);
    }
    return layer_ >= config_.Count("first_k_dense_replace", kMaxLayers, 0).value_or(0) &&
           layer_ % config_.Count("moe_layer_freq", kMaxLayers).value_or(1) == 0 &&
           (layer_ + 1) % config_.Count("decoder_sparse_step", kMaxLayers).value_or(1) == 0 &&
           !dense_layers_.contains(layer_);
  }

  ConfigFields& config_;
  const PartNames& names_;
  const FeedForward feed_forward_;
  const double width_;
  const std::set<int64_t> dense_layers_;
  int64_t layer_ = 0;
  std::string parent_;
  std::vector<Matrix> matrices_;
};

}  // namespace

ModuleNames Matrices::NamesOf(const Matrix& matrix, int64_t copy) const {
  if (matrix.role == MatrixRole::kHead) return {{"", "language_model."}, {"lm_head", "head"}};
  if (matrix.parent.empty()) return {roots, {std::string(matrix.name)}};
  // Some checkpoints and servers fuse neighbouring matrices, or name them otherwise.
  static const std::map<std::string_view, std::string_view> kOtherNames = {
      {"q_proj", "qkv_proj"},        {"k_proj", "qkv_proj"},      {"v_proj", "qkv_proj"},
      {"gate_proj", "gate_up_proj"}, {"up_proj", "gate_up_proj"}, {"in_proj_qkv", "in_proj_qkvz"},
      {"in_proj_z", "in_proj_qkvz"}, {"in_proj_a", "in_proj_ba"}, {"in_proj_b", "in_proj_ba"},
      {"w1", "gate_proj"},           {"w3", "up_proj"},           {"w2", "down_proj"}};
  ModuleNames names{.roots = roots};
  const auto add_under = [&](const std::string& parent) {
    names.paths.push_back(fmt::format("{}.{}", parent, matrix.name));
    if (const auto other = kOtherNames.find(matrix.name); other != kOtherNames.end()) {
      names.paths.push_back(fmt::format("{}.{}", parent, other->second));
    }
  };
  if (matrix.role == MatrixRole::kExpert) add_under(fmt::format("{}.{}", matrix.parent, copy));
  add_under(matrix.parent);
  return names;
}

Result<Matrices> ListMatrices(const Json& document, const std::vector<DecoderLayer>& layers) {
  ConfigFields config(document);
  if (config.family() == nullptr || config.family()->feed_forward == FeedForward::kUncounted) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("The weights of the model_type {:?} cannot be counted from a config.",
                            config.model_type()));
  }
  const std::optional<bool> is_tied = config["tie_word_embeddings"].Bool();
  Matrices matrices = MatrixLister(config).List(
      layers, is_tied.value_or(Field(document)["tie_word_embeddings"].Equals("true")));
  double parameters = 0;
  for (const Matrix& matrix : matrices.all) {
    parameters += matrix.outputs * matrix.inputs * matrix.copies;
  }
  if (parameters > kMaxParameters) {
    config.Reject("has more parameters than any model", ErrorCode::kInvalidArgument);
  }
  return config.status().map([&] { return std::move(matrices); });
}

}  // namespace kvkeep::plan
