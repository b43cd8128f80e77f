// Runs a product on any of the kernels that strip-inl.h describes: encodes the inputs, shares out
// the tasks and writes the outputs. Compiled once for each instruction set.
#if defined(KVKEEP_KERNELS_BATCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_BATCH_INL_H
#undef KVKEEP_KERNELS_BATCH_INL_H
#else
#define KVKEEP_KERNELS_BATCH_INL_H
#endif

#include <algorithm>

#include "server/matmul/product_plan.h"
#include "server/matmul/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

static_assert(kGroupTokens % kTileRows == 0 && kBatchTokens % kGroupTokens == 0);

// Up to this many tokens, each thread encodes them all, which is quicker than a barrier.
constexpr int64_t kFewTokens = 4;

// One thread's part in one batch of a product. Tokens are numbered from the batch's first.
template <typename Panel>
class BatchRunner {
 public:
  BatchRunner(const Product& product, int64_t first_token, int64_t tokens,
              const ProductScratch& scratch)
      : product_(product),
        shape_(product.weights.shape),
        first_token_(first_token),
        tokens_(tokens),
        token_inputs_(hwy::DivCeil(shape_.columns, kInputColumns)),
        inputs_(reinterpret_cast<Input*>(tokens <= kFewTokens ? scratch.own_inputs
                                                              : scratch.shared_inputs)),
        workspace_(scratch.workspace) {}

  void Run(Worker worker) const {
    const ProductPlan plan(shape_, Panel::kPanels, tokens_, worker.count());
    if (tokens_ <= kFewTokens) {
      if (plan.tasks() >= worker.count()) PrefetchBytes<kPrefetchBytes>(Start(plan, worker));
      Encode(0, tokens_);
    } else {
      worker.ForEachNear(hwy::DivCeil(tokens_, kTokens), [&](int64_t tile) HWY_ATTR {
        Encode(tile * kTokens, std::min(tokens_, (tile + 1) * kTokens));
      });
    }
    worker.ForEachNear(plan.tasks(), [&](int64_t index) HWY_ATTR { Multiply(plan.Task(index)); });
  }

 private:
  using Input = typename Panel::Input;
  static_assert(sizeof(Input) <= kInputColumns * sizeof(float));

  static constexpr int kTokens = Panel::kTokens;
  static constexpr int64_t kOutputs = Panel::kPanels * kPanelRows;

  // Inputs lie [tile][run of 32 columns][token of the tile].
  Input* InputsOf(int64_t token) const {
    return inputs_ + token / kTokens * kTokens * token_inputs_ + token % kTokens;
  }

  // The first weights that `worker` reads.
  const std::byte* Start(const ProductPlan& plan, Worker worker) const {
    return product_.weights.data +
           plan.Task(worker.ShareOf(plan.tasks()).first).first_panel * PanelBytes(shape_);
  }

  void Encode(int64_t first, int64_t end) const {
    InputRuns<Input> runs;
    size_t count = 0;
    for (int64_t token = first; token < end; ++token) {
      const float* from = product_.inputs.at(first_token_ + token);
      Input* to = InputsOf(token);
      for (int64_t column = 0; column < shape_.columns; column += kInputColumns, to += kTokens) {
        runs[count++] = {from + column, std::min(kInputColumns, shape_.columns - column), to};
        if (count < runs.size()) continue;
        Panel::Encode(runs);
        count = 0;
      }
    }
    if (count == 0) return;
    std::fill(runs.begin() + count, runs.end(), runs.front());
    Panel::Encode(runs);
  }

  void Multiply(const ProductTask& task) const {
    const int64_t panel_bytes = PanelBytes(shape_);
    for (int64_t index = task.first_panel; index < task.end_panel; index += Panel::kPanels) {
      const Strip strip(product_.weights.data + index * panel_bytes, panel_bytes,
                        std::min<int64_t>(Panel::kPanels, task.end_panel - index));
      Panel panel(strip, shape_.columns, task.end_token - task.first_token, workspace_);
      ForEachTile<kTokens>(task.first_token, task.end_token,
                           [&](auto rows, int64_t first) HWY_ATTR {
                             constexpr int kRows = decltype(rows)::value;
                             HWY_ALIGN float sums[kRows * kOutputs];
                             panel.template Multiply<kRows>(InputsOf(first), sums);
                             WriteOutputs(sums, first, kRows, index * kPanelRows);
                           });
    }
  }

  HWY_NOINLINE void WriteOutputs(const float* sums, int64_t first, int64_t tokens,
                                 int64_t first_row) const {
    for (int64_t token = first; token < first + tokens; ++token, sums += kOutputs) {
      float* to = product_.outputs.at(first_token_ + token) + first_row;
      if (first_row + kOutputs <= shape_.rows) {
        Tile<Panel::kPanels>(sums, kPanelRows).Store(to, kPanelRows);
      } else {
        std::copy_n(sums, shape_.rows - first_row, to);
      }
    }
  }

  const Product& product_;
  const WeightShape& shape_;
  int64_t first_token_;
  int64_t tokens_;
  int64_t token_inputs_;
  Input* inputs_;
  std::byte* workspace_;
};

}  // namespace

template <typename Panel>
void RunBatches(const Product& product, std::span<std::byte> bytes, Worker worker) {
  const ProductScratch scratch = CarveProductScratch(bytes, product.weights.shape.columns, worker);
  for (int64_t first = 0; first < product.tokens; first += kBatchTokens) {
    const int64_t tokens = std::min(kBatchTokens, product.tokens - first);
    BatchRunner<Panel>(product, first, tokens, scratch).Run(worker);
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
