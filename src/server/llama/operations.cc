#include "server/llama/operations.h"

#include <algorithm>
#include <bit>

#include "lib/attention/attention.h"
#include "lib/attention/paged_sequences.h"
#include "server/llama/state_nodes.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// With more rows a product is bound by arithmetic, and threads may divide the rows and not the
// weights.
constexpr int64_t kMaxReadAheadRows = 64;

// `sequences` are in the order of `step`.
std::vector<kernels::PagedSequence> RowsWithLogits(
    std::span<const StepSequence> step, std::span<const kernels::PagedSequence> sequences) {
  std::vector<kernels::PagedSequence> wanted;
  for (size_t index = 0; index < step.size(); ++index) {
    if (!step[index].wants_logits) continue;
    kernels::PagedSequence& sequence = wanted.emplace_back(sequences[index]);
    const int32_t skipped = sequence.tokens - step[index].logit_rows;
    sequence.first_position += skipped;
    sequence.first_row += skipped;
    sequence.tokens -= skipped;
  }
  return wanted;
}

}  // namespace

Operations::Operations(const ModelInfo& info, const GraphInfo& graph, const WeightStore& weights,
                       int32_t threads)
    : info_(info),
      graph_(graph),
      weights_(weights),
      threads_(threads),
      products_(weights, threads),
      row_operations_(info.layout.has_state()),
      recurrences_(info.layout, graph.state_slots) {}

void Operations::StoreAs(const Layout& layout, const kernels::KvTransforms& transforms) {
  layers_.resize(layout.layers().size());
  for (int32_t layer = 0; layer < std::ssize(layers_); ++layer) {
    layers_[layer] = transforms.View(layout, layer);
  }
}

void Operations::BeginStep(std::span<const StepSequence> step) {
  sequences_ = SequencesByGroup(step);
  rows_ = 0;
  for (const StepSequence& sequence : step) rows_ += std::ssize(sequence.tokens);
  overflowed_.assign(rows_, 0);
  wanted_.clear();
  for (auto& group : sequences_) {
    wanted_.push_back(RowsWithLogits(step, group));
    kernels::GroupSharers(group, info_.layout.block_tokens());
    kernels::GroupSharers(wanted_.back(), info_.layout.block_tokens());
  }
  attentions_made_ = 0;
  row_operations_.BeginStep();
  recurrences_.BeginStep(step);
}

std::vector<Status> Operations::Overflows(std::span<const StepSequence> step) const {
  std::vector<Status> statuses = OverflowsBySequence(step, overflowed_);
  for (size_t index = 0; index < step.size(); ++index) {
    if (Status state = recurrences_.SequenceStatus(index); !state) statuses[index] = state;
  }
  return statuses;
}

Result<Operation> Operations::For(const ggml_tensor* node) {
  Result<Operation> operation = Choose(node);
  if (!operation) return Fail(NodeError(node, operation.error().message));
  if (samples_ == nullptr || !*operation) return operation;
  return samples_->Watch(node, *std::move(operation));
}

Result<Operation> Operations::Choose(const ggml_tensor* node) {
  if (!WillRun(node)) return Operation();
  if (IsProduct(node)) return products_.Prepare(node);
  if (IsAppend(node)) return Append(node);
  if (node->op == GGML_OP_FLASH_ATTN_EXT) return Attend(node);
  if (IsRecurrence(node) || JoinsState(node)) return recurrences_.For(node);
  if (node->op == GGML_OP_GET_ROWS) return LookUp(node);
  // Calibration leaves the rest to ggml. Other rounding would give other constants, and other keys.
  return samples_ == nullptr ? row_operations_.For(node) : Operation();
}

Result<Operation> Operations::Append(const ggml_tensor* node) {
  const ggml_tensor* fresh = node->src[0];  // [row][KV head * dimension], after RoPE.
  const int32_t layer = LayerOf(node);
  const LayerPlacement& placement = info_.layout.layers()[layer];
  const bool keys = AppendsKeys(node);
  const int64_t dimension = keys ? placement.shape.key_dim : placement.shape.value_dim;
  if (!HasFloatRows(fresh) || fresh->ne[0] != dimension * placement.shape.kv_heads ||
      fresh->ne[1] != rows_) {
    return Fail(ErrorCode::kUnsupported, "does not store one row for each token");
  }
  const kernels::HeadsView<const float> rows{RowAt<float>(fresh, 0), FloatStride(fresh, 1),
                                             dimension};
  return [this, rows, group = placement.group, layer,
          append = keys ? kernels::AppendKeys : kernels::AppendValues](float* /*output*/,
                                                                       kernels::Team& team) {
    append(layers_[layer], sequences_[group], rows, team, overflowed_);
  };
}

Result<Operation> Operations::Attend(const ggml_tensor* node) {
  const ggml_tensor* queries = node->src[0];  // [head][row][dimension]
  const ggml_tensor* sinks = node->src[4];
  if (!HasFloatRows(queries) || queries->ne[1] != rows_ || queries->ne[3] != 1) {
    return Fail(ErrorCode::kUnsupported, "does not have one query for each token");
  }
  const int32_t layer = LayerOf(node->src[1]);
  const LayerPlacement& placement = info_.layout.layers()[layer];
  const kernels::Attention prepared{
      .span = placement.shape.span,
      .heads = static_cast<int32_t>(queries->ne[2]),
      .scale = std::bit_cast<float>(node->op_params[0]),
      .soft_cap = std::bit_cast<float>(node->op_params[2]),
      .max_alibi_bias = std::bit_cast<float>(node->op_params[1]),
      .sinks = sinks != nullptr ? RowAt<float>(sinks, 0) : nullptr,
      .queries = {RowAt<float>(queries, 0), FloatStride(queries, 1), FloatStride(queries, 2)},
      .outputs = {nullptr, FloatStride(node, 2), FloatStride(node, 1)}};
  // Scratch grows while the graph is walked, since an operation may not allocate.
  const int64_t scratch_bytes =
      kernels::AttentionScratchBytes(layers_[layer], prepared.heads, info_.max_model_len, threads_);
  if (std::ssize(attention_scratch_.bytes()) < scratch_bytes) {
    attention_scratch_ = kernels::Buffer(scratch_bytes);
  }
  // If no later node mixes tokens, this one matters only to those that want logits.
  const bool last = ++attentions_made_ == graph_.attention_nodes && graph_.ends_with_attention;
  return
      [this, prepared, layer, last, group = placement.group](float* output, kernels::Team& team) {
        kernels::Attention attention = prepared;
        attention.layer = layers_[layer];
        attention.sequences = (last ? wanted_ : sequences_)[group];
        if (last) {  // The other rows still pass through a few nodes.
          team.ForEachRange(
              rows_ * prepared.outputs.row_stride, kTaskFloats,
              [&](int64_t first, int64_t end) { std::fill(output + first, output + end, 0.0F); });
        }
        attention.outputs.data = output;
        kernels::Attend(attention, attention_scratch_.bytes(), team);
      };
}

// A tied embedding is packed for the output product. With its tokens looked up there too, the
// original need not be kept.
Operation Operations::LookUp(const ggml_tensor* node) const {
  const std::span<const kernels::PackedWeights> packed = weights_.Find(node->src[0]);
  const ggml_tensor* ids = node->src[1];
  if (packed.size() != 1 || !ggml_is_vector(ids) || !ggml_is_contiguous(ids)) return {};
  return [rows = std::span(RowAt<const int32_t>(ids, 0), ids->ne[0]), stride = FloatStride(node, 1),
          table = packed.front()](float* output, kernels::Team& team) {
    team.ForEachNear(std::ssize(rows), [&](int64_t row) {
      kernels::UnpackRow(table, rows[row], output + row * stride);
    });
  };
}

std::span<const std::byte> Operations::WeightsToReadAhead(
    std::span<const ggml_tensor* const> nodes) const {
  if (nodes[0]->op != GGML_OP_MUL_MAT || nodes[0]->ne[1] > kMaxReadAheadRows) return {};
  const std::span<const kernels::PackedWeights> packed = weights_.Find(nodes[0]->src[0]);
  if (packed.empty()) return {};
  const kernels::PackedWeights weights = products_.Join(nodes).value_or(packed[0]);
  return {weights.data, static_cast<size_t>(kernels::PackedBytes(weights.shape))};
}

int32_t Operations::LayerOf(const ggml_tensor* cache) const {
  return graph_.layer_of_cache.at(Root(cache)->name);
}

}  // namespace kvkeep
