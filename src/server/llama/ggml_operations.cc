#include "server/llama/ggml_operations.h"

#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "lib/base/check.h"
#include "server/llama/runtime.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// Setting up a graph takes about as long as ggml needs for a tenth of these.
constexpr int64_t kSliceElements = int64_t{1} << 14;

// The dimension of each operand that goes with the one along which the node is cut.
constexpr int kWhole = -1;
using OperandCuts = std::array<int, GGML_MAX_SRC>;

std::optional<OperandCuts> CutsOf(const ggml_tensor* node, int dimension) {
  OperandCuts cuts{};
  cuts.fill(dimension);
  switch (node->op) {
    case GGML_OP_ADD:
    case GGML_OP_SUB:
    case GGML_OP_MUL:
    case GGML_OP_DIV:
    case GGML_OP_SCALE:
    case GGML_OP_SQR:
    case GGML_OP_SQRT:
    case GGML_OP_CLAMP:
    case GGML_OP_UNARY:
    case GGML_OP_GLU:
    case GGML_OP_NORM:
    case GGML_OP_L2_NORM:
    case GGML_OP_SUM_ROWS:
    case GGML_OP_ARGSORT:
    case GGML_OP_REPEAT:
      return cuts;
    case GGML_OP_SOFT_MAX:  // A mask's slopes and the sinks go by the number of the head.
      return node->src[1] == nullptr && node->src[2] == nullptr ? std::optional(cuts)
                                                                : std::nullopt;
    case GGML_OP_CONCAT:
      return node->op_params[0] != dimension ? std::optional(cuts) : std::nullopt;
    case GGML_OP_CONT:  // It may reshape, which keeps the outermost slices only if they are as
                        // many.
      for (int outer = dimension; outer < GGML_MAX_DIMS; ++outer) {
        if (node->src[0]->ne[outer] != node->ne[outer]) return std::nullopt;
      }
      return cuts;
    case GGML_OP_GET_ROWS:
      return OperandCuts{dimension == 1 ? kWhole : dimension, dimension - 1};
    case GGML_OP_ADD_ID:
      return OperandCuts{dimension, kWhole, dimension - 1};
    case GGML_OP_ROPE:
      return OperandCuts{dimension, kWhole, kWhole};
    default:
      return std::nullopt;
  }
}

// The outermost that is more than one. But M-RoPE finds its positions by the number of tokens, so
// RoPE is cut between heads.
int CutDimension(const ggml_tensor* node) {
  return node->op == GGML_OP_ROPE ? 1 : ggml_n_dims(node) - 1;
}

void Narrow(ggml_tensor& tensor, int dimension, int64_t first, int64_t end) {
  tensor.data = static_cast<std::byte*>(tensor.data) + first * tensor.nb[dimension];
  tensor.ne[dimension] = end - first;
}

void ComputeAlone(ggml_tensor* node) {
  static const auto make_plan = KVKEEP_GGML_CPU_FUNCTION(ggml_graph_plan);
  static const auto compute = KVKEEP_GGML_CPU_FUNCTION(ggml_graph_compute);
  const ggml_context_ptr context(
      ggml_init({.mem_size = ggml_graph_overhead_custom(1, /*grads=*/false), .no_alloc = true}));
  ggml_cgraph* graph = ggml_new_graph_custom(context.get(), 1, /*grads=*/false);
  ggml_graph_add_node(graph, node);
  ggml_cplan plan = make_plan(graph, /*n_threads=*/1, /*threadpool=*/nullptr);
  std::vector<uint8_t> work(plan.work_size);
  plan.work_data = work.data();
  KVKEEP_CHECK(compute(graph, &plan) == GGML_STATUS_SUCCESS);
}

// None if the node is small, or its rows may depend on each other.
std::optional<OperandCuts> PlanCuts(const ggml_tensor* node, int dimension) {
  if (dimension == 0 || ggml_nelements(node) < 2 * kSliceElements) return std::nullopt;
  std::optional<OperandCuts> cuts = CutsOf(node, dimension);
  for (int index = 0; cuts && index < GGML_MAX_SRC; ++index) {
    const ggml_tensor* operand = node->src[index];
    int& cut = (*cuts)[index];
    if (operand == nullptr || cut == kWhole) continue;
    if (operand->ne[cut] == 1) cut = kWhole;  // It repeats.
    if (cut != kWhole && operand->ne[cut] != node->ne[dimension]) return std::nullopt;
  }
  return cuts;
}

// A copy of a node and its operands, which is all that ggml's kernels read of a graph.
class GgmlNode {
 public:
  explicit GgmlNode(const ggml_tensor* node)
      : node_(*node), dimension_(CutDimension(node)), cuts_(PlanCuts(node, dimension_)) {
    for (int index = 0; index < GGML_MAX_SRC; ++index) {
      if (node->src[index] != nullptr) operands_.emplace_back(index, *node->src[index]);
    }
  }

  void operator()(float* output, kernels::Team& team) const {
    const int64_t size = node_.ne[dimension_];
    const int64_t grain = cuts_ ? kSliceElements / (ggml_nelements(&node_) / size) : size;
    team.ForEachRange(size, grain, [&](int64_t first, int64_t end) {
      ggml_tensor slice = node_;
      slice.data = output;
      Narrow(slice, dimension_, first, end);
      auto operands = operands_;
      for (auto& [index, operand] : operands) {
        if (cuts_ && (*cuts_)[index] != kWhole) Narrow(operand, (*cuts_)[index], first, end);
        slice.src[index] = &operand;
      }
      ComputeAlone(&slice);
    });
  }

 private:
  ggml_tensor node_;
  std::vector<std::pair<int, ggml_tensor>> operands_;  // With their places among its sources.
  int dimension_;
  std::optional<OperandCuts> cuts_;
};

}  // namespace

Operation OnGgml(const ggml_tensor* node) { return GgmlNode(node); }

}  // namespace kvkeep
