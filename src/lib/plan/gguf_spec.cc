#include "lib/plan/gguf_spec.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "lib/json/field.h"

namespace kvkeep::plan {
namespace {

// llama.cpp's code, and not the file, says which layers of these architectures have a window. It
// ignores the window of any other, such as Phi-3's.
struct WindowPattern {
  std::string_view architecture;
  int32_t period = 0;  // Each such layer is full. 0 if the file has a list.
  int32_t default_tokens = 0;
  bool full_first = false;
};

constexpr auto kWindowPatterns = std::to_array<WindowPattern>({{"afmoe", 4},
                                                               {"cohere2", 4},
                                                               {"exaone-moe", 4, 128},
                                                               {"exaone4", 4, 4096},
                                                               {"gemma2", 2, 4096},
                                                               {"gemma3", 6},
                                                               {"gemma3n", 5},
                                                               {"gemma4"},
                                                               {"gpt-oss", 2},
                                                               {"llama4", 4, 8192},
                                                               {"mimo2"},
                                                               {"olmo2", 4},
                                                               {"plamo3", 8},
                                                               {"smallthinker", 4, 0, true},
                                                               {"step35"}});

constexpr int64_t kMaxSsmSize = 1 << 20;
constexpr int64_t kGemma3nOwnLayers = 20;
constexpr int64_t kExaone4LayersWithWindows = 64;

// A fault is left in `root_`, and reading goes on with a harmless value.
class GgufReader {
 public:
  explicit GgufReader(const Json& metadata)
      : root_(metadata, "The header"),
        architecture_(root_["general.architecture"].Required().String(64).value_or("")),
        layers_(Need("block_count", kMaxLayers)),
        context_(Key("context_length").Integer(0, INT64_MAX).value_or(0)) {}

  Result<ModelSpec> Read() const {
    RejectUnplannable();
    ModelSpec model{
        .architecture = architecture_,
        .max_context = static_cast<int32_t>(std::min<int64_t>(context_, kMaxContextTokens)),
        .is_gguf = true};
    for (int64_t layer = 0, owners = LayersThatStore(); layer < owners; ++layer) {
      const Field counts = Key("attention.head_count");
      const int64_t heads =
          OfLayer(Key("ssm.state_size").present() ? counts : counts.Required(), layer).value_or(0);
      const int64_t kv_heads = OfLayer(Key("attention.head_count_kv"), layer).value_or(heads);
      const bool attends = heads > 0 && kv_heads > 0 && !IsLinear(layer);
      if (attends) {
        model.query_heads = static_cast<int32_t>(heads);
        model.layers.push_back(ShapeOf(layer, heads, kv_heads));
      }
      if (const int64_t bytes = StateOf(layer, heads, attends).bytes(); bytes > 0) {
        model.state_bytes.push_back(bytes);
      }
    }
    if (Key("attention.indexer.key_length").present()) {
      model.notes.emplace_back(
          "The model's index keys, and any compressed KV, are not counted from a GGUF header; plan "
          "its config.json for those.");
    }
    return root_.status().and_then([&] { return CheckSpec(model); }).map([&] {
      return std::move(model);
    });
  }

 private:
  Field Key(std::string_view name) const {
    return root_[fmt::format("{}.{}", architecture_, name)];
  }

  int64_t Need(std::string_view name, int64_t max) const {
    return Key(name).Required().Integer(1, max).value_or(1);
  }

  // A value may be one for all layers, or a list.
  static std::optional<int64_t> OfLayer(const Field& field, int64_t layer,
                                        int64_t max = kMaxHeads) {
    if (!field.is_array()) return field.Integer(0, max);
    if (std::cmp_less(layer, field.ArraySize())) return field[layer].Integer(0, max);
    field.Reject("has fewer values than the model has layers");
    return std::nullopt;
  }

  void RejectUnplannable() const {
    const auto reject = [&](std::string_view kind) {
      root_.Reject(fmt::format("is of a {:?} model, {}", architecture_, kind),
                   ErrorCode::kUnsupported);
    };
    if (Key("attention.causal").Equals("0") || Key("pooling_type").Integer(0, 99).value_or(0) > 0) {
      reject("which is not causal or gives embeddings, and so keeps no KV cache");
    }
    for (const char* key : {"decoder_start_token_id", "wkv.head_size"}) {
      if (Key(key).present()) reject(fmt::format("whose layout is not known: it has {}", key));
    }
  }

  // The last layers may read the KV of earlier ones, or be for speculative decoding.
  int64_t LayersThatStore() const {
    if (architecture_ == "gemma3n") return std::min(layers_, kGemma3nOwnLayers);
    return layers_ - Key("nextn_predict_layers").Integer(0, layers_).value_or(0) -
           Key("attention.shared_kv_layers").Integer(0, layers_).value_or(0);
  }

  // A hybrid's file gives its recurrent layers no KV heads, but Qwen's goes by an interval, and
  // Mamba 2's may count its state's heads as attention's.
  bool IsLinear(int64_t layer) const {
    if (architecture_.starts_with("mamba")) return true;
    if (architecture_ != "qwen3next" && !architecture_.starts_with("qwen35")) return false;
    return (layer + 1) % Key("full_attention_interval").Integer(1, kMaxLayers).value_or(4) != 0;
  }

  AttentionSpan SpanOf(int64_t layer) const {
    const auto pattern =
        std::ranges::find(kWindowPatterns, architecture_, &WindowPattern::architecture);
    if (pattern == kWindowPatterns.end() ||
        (architecture_ == "exaone4" && layers_ != kExaone4LayersWithWindows)) {
      return {};
    }
    const bool is_chunked = architecture_ == "llama4";
    int64_t tokens =
        Key("attention.sliding_window").Integer(0, INT32_MAX).value_or(pattern->default_tokens);
    // llama.cpp reads only whether Llama 4 has chunks, and fixes their size.
    if (is_chunked && tokens > 0) tokens = pattern->default_tokens;
    if (tokens == 0 || !HasWindow(*pattern, layer)) return {};
    return {is_chunked ? AttentionSpan::Kind::kChunked : AttentionSpan::Kind::kSliding,
            static_cast<int32_t>(tokens)};
  }

  bool HasWindow(const WindowPattern& pattern, int64_t layer) const {
    const Field own = Key("attention.sliding_window_pattern");
    if (pattern.period == 0) return OfLayer(own.Required(), layer) != 0;
    const int64_t period =
        own.is_array() ? pattern.period : own.Integer(0, kMaxLayers).value_or(pattern.period);
    return period == 0 || (layer + (pattern.full_first ? 0 : 1)) % period != 0;
  }

  LayerShape ShapeOf(int64_t layer, int64_t heads, int64_t kv_heads) const {
    const AttentionSpan span = SpanOf(layer);
    const auto dim = [&](const std::string& name) {
      if (span.tokens > 0 && Key(name + "_swa").present()) return Need(name + "_swa", kMaxHeadDim);
      return Key(name).present() ? Need(name, kMaxHeadDim)
                                 : Need("embedding_length", heads * kMaxHeadDim) / heads;
    };
    return {.kv_heads = static_cast<int32_t>(kv_heads),
            .key_dim = static_cast<int32_t>(dim("attention.key_length")),
            .value_dim = static_cast<int32_t>(dim("attention.value_length")),
            .value_in_key = Key("attention.key_length_mla").present(),
            // A window that no sequence can fill is none.
            .span = span.tokens < context_ ? span : AttentionSpan()};
  }

  // The sizes of llama.cpp's rows of `cache_r` and `cache_s`, in the layers that use them.
  RecurrentShape StateOf(int64_t layer, int64_t heads, bool attends) const {
    // Falcon-H1 has both in every layer, and Nemotron-H has layers with neither.
    if (attends && architecture_ != "falcon-h1") return {};
    if (architecture_.starts_with("nemotron_h") &&
        OfLayer(Key("feed_forward_length"), layer, INT32_MAX) > 0) {
      return {};
    }
    if (const auto kernel = Key("shortconv.l_cache").Integer(1, kMaxSsmSize)) {
      return {Need("embedding_length", kMaxSsmSize), *kernel};
    }
    if (const auto dim = Key("kda.head_dim").Integer(1, kMaxHeadDim)) {
      return {3 * heads * *dim, Need("ssm.conv_kernel", kMaxHeads), heads * *dim * *dim};
    }
    if (!Key("ssm.state_size").present()) return {};
    const int64_t inner = Need("ssm.inner_size", kMaxSsmSize);
    const int64_t state = Need("ssm.state_size", kMaxSsmSize);
    const int64_t groups = Key("ssm.group_count").Integer(0, kMaxHeads).value_or(0);
    return {inner + 2 * groups * state, Need("ssm.conv_kernel", kMaxHeads), inner * state};
  }

  const Field root_;
  const std::string architecture_;
  const int64_t layers_;
  const int64_t context_;
};

}  // namespace

Result<ModelSpec> SpecFromGguf(const Json& metadata) { return GgufReader(metadata).Read(); }

}  // namespace kvkeep::plan
