#include "server/llama/graph_info.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <set>
#include <utility>

#include "server/llama/state_nodes.h"
#include "server/llama/step_context.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

constexpr int32_t kContextTokens = 256;
constexpr int32_t kKeptTokens = 2;  // Positions 0 and 1 stay in libllama's cache throughout.

// These come from the file, and ggml asserts on them only while it computes, which would abort.
bool HasImpossibleSettings(const ggml_tensor* node) {
  if (node->op == GGML_OP_NORM || node->op == GGML_OP_RMS_NORM) {
    const auto epsilon = std::bit_cast<float>(node->op_params[0]);
    return std::isnan(epsilon) || epsilon < 0;
  }
  if (node->op != GGML_OP_ROPE) return false;
  const int32_t rotated = node->op_params[1];
  return rotated < 0 || rotated > node->ne[0] || rotated % 2 != 0;
}

bool IsWeight(const ggml_tensor* tensor) {
  return tensor->op == GGML_OP_NONE && tensor->buffer != nullptr &&
         ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// The mask as libllama filled it in, or null if the graph computes it.
const ggml_tensor* InputMask(const ggml_tensor* attention) {
  const ggml_tensor* mask = attention->src[3];
  if (mask != nullptr && mask->op == GGML_OP_CPY) mask = mask->src[0];
  return mask != nullptr && mask->op == GGML_OP_NONE ? mask : nullptr;
}

int32_t CountVisible(const ggml_tensor* mask, int64_t row) {
  int32_t visible = 0;
  for (int64_t cell = 0; cell < mask->ne[0]; ++cell) {
    const float bias = mask->type == GGML_TYPE_F16
                           ? ggml_fp16_to_fp32(RowAt<ggml_fp16_t>(mask, row)[cell])
                           : RowAt<float>(mask, row)[cell];
    visible += std::isfinite(bias) ? 1 : 0;
  }
  return visible;
}

class GraphInspector {
 public:
  GraphInspector(llama_model* model, StepContext& context) : model_(model), context_(context) {}

  Result<GraphInfo> Run() {
    if (context_.memory() == nullptr) return Fail(ErrorCode::kUnsupported, "it has no KV cache");
    return Walk(0, kKeptTokens, [this](ggml_tensor* node) { return ReadNode(node); })
        .and_then([this] { return graph_.layers.empty() ? Status() : ReadSpans(); })
        .and_then([this]() -> Result<GraphInfo> {
          if (graph_.cache_nodes == 0 || written_.size() != graph_.layer_of_cache.size()) {
            return Fail(ErrorCode::kUnsupported, "its cache is not read by flash attention");
          }
          return std::move(graph_);
        });
  }

 private:
  // Shows `visit` the graph of `count` tokens at `position`, with its inputs filled in.
  Status Walk(int32_t position, int32_t count, const std::function<Status(ggml_tensor*)>& visit) {
    const std::vector<Token> tokens(count);
    const StepSequence sequence{.tokens = tokens, .first_position = position, .wants_logits = true};
    Status visited;
    const auto before = [&](ggml_tensor* node) {
      if (visited) visited = visit(node);
      // ggml then skips the node, so a walk costs no arithmetic.
      node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
      return false;
    };
    const Status built = context_.Decode({&sequence, 1}, {.before = before});
    if (built) return visited;
    const char* hint = llama_model_is_hybrid(model_)
                           ? ", as when a hybrid lacks attention or recurrent layers"
                           : "";
    return Fail(built.error().code,
                fmt::format("llama.cpp cannot run it{}: {}", hint, built.error().message));
  }

  Status ReadNode(const ggml_tensor* node) {
    if (!WillRun(node) || IsView(node)) return {};
    if (HasImpossibleSettings(node)) return Fail(NodeError(node, "has impossible settings"));
    if (Status checked = CheckUseOfState(node); !checked) return checked;
    CountReads(node);
    if (IsRecurrence(node)) return ReadRecurrence(node);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) return ReadAttention(node);
    if (IsAppend(node)) {
      ++graph_.cache_nodes;
      if (written_.emplace(Root(node)->name).second) return {};
      return Fail(NodeError(node, "writes to a cache for the second time"));
    }
    for (const ggml_tensor* source : node->src) {
      if (source != nullptr && InCache(source)) {
        return Fail(NodeError(node, "uses the KV cache outside flash attention"));
      }
    }
    if (IsProduct(node) && IsWeight(node->src[0])) graph_.matrices.push_back(node->src[0]);
    return {};
  }

  void CountReads(const ggml_tensor* node) {
    for (const ggml_tensor* source : node->src) {
      if (source != nullptr && IsWeight(Root(source))) ++graph_.readers[Root(source)->data];
    }
  }

  Status ReadAttention(const ggml_tensor* node) {
    const ggml_tensor* keys = node->src[1];  // [KV head][cell][dimension]
    const ggml_tensor* values = node->src[2];
    for (const ggml_tensor* cache : {keys, values}) {
      if (!written_.contains(Root(cache)->name) || cache->data != Root(cache)->data) {
        return Fail(NodeError(node, "attends to something other than the KV cache"));
      }
    }
    if (InputMask(node) == nullptr) return Fail(NodeError(node, "has no fixed causal mask"));
    ++graph_.cache_nodes;
    ++graph_.attention_nodes;
    graph_.ends_with_attention = true;
    const auto layer = static_cast<int32_t>(graph_.layers.size());
    // A layer that reads an earlier layer's cache stores nothing of its own.
    if (!graph_.layer_of_cache.emplace(Root(keys)->name, layer).second) return {};
    graph_.layer_of_cache.emplace(Root(values)->name, layer);
    graph_.layers.push_back({.kv_heads = static_cast<int32_t>(keys->ne[2]),
                             .key_dim = static_cast<int32_t>(keys->ne[0]),
                             .value_dim = static_cast<int32_t>(values->ne[0]),
                             .value_in_key = Root(keys) == Root(values)});
    return {};
  }

  // A layer is one or more convolutions, whose states lie in one tensor, and then perhaps a scan.
  Status ReadRecurrence(const ggml_tensor* node) {
    const ggml_tensor* input = StateInput(node);
    const ggml_tensor* state = StateBehind(input);
    if (!states_read_.emplace(state, input->view_offs).second) {
      return Fail(NodeError(node, "reads a recurrent state for the second time"));
    }
    const bool same_layer = open_layer_ != nullptr && (IsScan(node) || state == open_layer_);
    if (!same_layer) graph_.state_bytes.push_back(0);
    open_layer_ = IsScan(node) ? nullptr : state;
    graph_.state_slots.push_back({.layer = static_cast<int32_t>(graph_.state_bytes.size() - 1),
                                  .offset_bytes = graph_.state_bytes.back()});
    graph_.state_bytes.back() += ggml_nelements(input) * int64_t{sizeof(float)};
    ++graph_.cache_nodes;
    graph_.ends_with_attention = false;
    return {};
  }

  // Masks tell windows, chunks and full attention apart only at the model's boundary. So this walks
  // up to it, forgetting the positions on the way, and reads the rows on either side.
  Status ReadSpans() {
    const int32_t window = llama_model_n_swa(model_);
    const bool reachable = window > 0 && window < llama_model_n_ctx_train(model_);
    const int32_t boundary = std::max(reachable ? window : 0, kKeptTokens + 1);
    for (int32_t position = kKeptTokens; position < boundary - 1;) {
      const int32_t count = std::min(boundary - 1 - position, kContextTokens / 2);
      if (Status walked = Walk(position, count, [](ggml_tensor*) { return Status(); }); !walked) {
        return walked;
      }
      position += count;
      // The newest position stays, because libllama wants the next one to follow it.
      llama_memory_seq_rm(context_.memory(), 0, kKeptTokens, position - 1);
    }
    std::vector<int32_t> held = {0, 1, boundary - 1, boundary};
    if (boundary - 2 >= kKeptTokens) held.push_back(boundary - 2);
    std::set<int32_t> layers_read;
    return Walk(boundary - 1, 2, [&](ggml_tensor* node) -> Status {
      if (node->op != GGML_OP_FLASH_ATTN_EXT) return {};
      const int32_t layer = graph_.layer_of_cache.at(Root(node->src[1])->name);
      const std::optional<AttentionSpan> span = MatchSpan(InputMask(node), boundary, held);
      AttentionSpan& known = graph_.layers[layer].span;
      if (!span || (!layers_read.insert(layer).second && known != *span)) {
        return Fail(NodeError(node, "has a mask that is not causal, sliding or chunked"));
      }
      known = *span;
      return {};
    });
  }

  // The mask's two rows are at `boundary - 1` and `boundary`; its cells are the positions `held`.
  static std::optional<AttentionSpan> MatchSpan(const ggml_tensor* mask, int32_t boundary,
                                                const std::vector<int32_t>& held) {
    using enum AttentionSpan::Kind;
    for (const AttentionSpan span :
         {AttentionSpan{kFull, 0}, {kSliding, boundary}, {kChunked, boundary}}) {
      const auto visible = [&](int32_t query) {
        return std::ranges::count_if(
            held, [&](int32_t key) { return key >= span.FirstVisible(query) && key <= query; });
      };
      if (CountVisible(mask, 0) == visible(boundary - 1) &&
          CountVisible(mask, 1) == visible(boundary)) {
        return span;
      }
    }
    return std::nullopt;
  }

  llama_model* model_;
  StepContext& context_;
  GraphInfo graph_;
  std::set<std::string> written_;                                // Names of cache tensors.
  std::set<std::pair<const ggml_tensor*, size_t>> states_read_;  // With offsets.
  const ggml_tensor* open_layer_ = nullptr;  // The last convolution's state, until a scan follows.
};

}  // namespace

Result<GraphInfo> InspectGraph(llama_model* model) {
  return StepContext::Create(model,
                             {.tokens = kContextTokens, .sequences = 1, .computes_nothing = true})
      .and_then([&](const auto& context) { return GraphInspector(model, *context).Run(); });
}

}  // namespace kvkeep
