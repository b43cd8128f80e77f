// Runs a product on any of the kernels that strip-inl.h describes: encodes the inputs, shares out
// the tasks and writes the outputs. Compiled once for each instruction set.
#if defined(KVKEEP_KERNELS_BATCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_BATCH_INL_H
#undef KVKEEP_KERNELS_BATCH_INL_H
#else
#define KVKEEP_KERNELS_BATCH_INL_H
#endif

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "server/matmul/product_plan.h"
#include "server/matmul/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

static_assert(kGroupTokens % kTileRows == 0 && kBatchTokens % kGroupTokens == 0);
static_assert(kJoinedRows % (kMaxStripPanels * kPanelRows) == 0);

// Each thread encodes all of a few tokens, which is quicker than sharing that out.
constexpr bool EncodesAlone(int64_t tokens, int64_t threads) {
  return tokens <= 4 || (tokens <= kGroupTokens && tokens * threads <= 2 * kGroupTokens);
}

// One thread's part in one batch of a product. Tokens are numbered from the batch's first.
template <typename Panel>
class BatchRunner {
 public:
  BatchRunner(const Product& product, int64_t first_token, int64_t tokens, int32_t threads,
              const ProductScratch& scratch)
      : product_(product),
        shape_(product.weights.shape),
        panel_bytes_(PanelBytes(shape_)),
        first_token_(first_token),
        tokens_(tokens),
        token_inputs_(hwy::DivCeil(shape_.columns, kBlockColumns)),
        encodes_alone_(EncodesAlone(tokens, threads)),
        inputs_(
            reinterpret_cast<Input*>(encodes_alone_ ? scratch.own_inputs : scratch.shared_inputs)),
        workspace_(scratch.workspace) {}

  // On the leader's runner.
  void Run(std::span<std::byte> scratch, Team& team) const {
    const ProductPlan plan(shape_, TakesPairs() ? 2 : Panel::kPanels, tokens_, team.threads(),
                           TakesFour() ? 2 : 1);
    if (!encodes_alone_) {
      team.ForEachNear(hwy::DivCeil(tokens_, kTokens), [&](int64_t tile) HWY_ATTR {
        Encode(tile * kTokens, std::min(tokens_, (tile + 1) * kTokens));
      });
    }
    team.Run(plan.tasks(), Sharing::kNear, [&](Worker& worker) HWY_ATTR {
      BatchRunner(product_, first_token_, tokens_, team.threads(),
                  CarveProductScratch(scratch, shape_.columns, worker.index()))
          .RunTasks(plan, worker);
    });
  }

 private:
  using Input = typename Panel::Input;
  static_assert(sizeof(Input) <= kBlockColumns * sizeof(float));

  static constexpr int kTokens = Panel::kTokens;
  static constexpr int64_t kOutputs = Panel::kPanels * kPanelRows;

  // Inputs lie [tile][block of 32 columns][token of the tile].
  Input* InputsOf(int64_t token) const {
    return inputs_ + token / kTokens * kTokens * token_inputs_ + token % kTokens;
  }

  bool TakesPairs() const { return tokens_ <= Panel::kFarTokens; }
  bool TakesFour() const { return TakesPairs() && tokens_ == 1; }

  const std::byte* PanelAt(int64_t index) const {
    return product_.weights.data + index * panel_bytes_;
  }

  void RunTasks(const ProductPlan& plan, Worker& worker) const {
    bool encoded = !encodes_alone_;
    while (const auto index = worker.Next()) {
      const ProductTask task = plan.Task(*index);
      if (!std::exchange(encoded, true)) {
        PrefetchStart(plan, task);
        Encode(0, tokens_);
      }
      if constexpr (Panel::kFarTokens > 0) {
        if (TakesPairs()) {
          MultiplyPairs(plan, task);
          continue;
        }
      }
      Multiply(task);
    }
  }

  void PrefetchStart(const ProductPlan& plan, const ProductTask& task) const {
    if (!TakesPairs()) return PrefetchBytes<kPrefetchBytes>(PanelAt(task.first_panel));
    for (int64_t index = task.first_panel; index < std::min(task.end_panel, task.first_panel + 4);
         index += 2) {
      const auto [first, second] = plan.FarPair(index);
      PrefetchBytes<kPrefetchBytes / 4>(PanelAt(first));
      PrefetchBytes<kPrefetchBytes / 4>(PanelAt(second));
    }
  }

  void Encode(int64_t first, int64_t end) const {
    for (int64_t token = first; token < end; ++token) {
      Panel::Encode(product_.inputs.at(first_token_ + token), shape_.columns, InputsOf(token));
    }
  }

  void MultiplyPairs(const ProductPlan& plan, const ProductTask& task) const {
    int64_t index = task.first_panel;
    for (; TakesFour() && index + 2 < task.end_panel; index += 4) MultiplyFar<1, 4>(plan, index);
    for (; index < task.end_panel; index += 2) {
      ForEachTile<Panel::kFarTokens>(0, tokens_, [&](auto rows, int64_t /*first*/) HWY_ATTR {
        MultiplyFar<decltype(rows)::value, 2>(plan, index);
      });
    }
  }

  // All tokens times the panels that stand for `kCount` from `index` on.
  template <int kRows, size_t kCount>
  HWY_INLINE void MultiplyFar(const ProductPlan& plan, int64_t index) const {
    std::array<int64_t, kCount> indices;
    std::array<const std::byte*, kCount> panels;
    for (size_t i = 0; i < kCount; i += 2) {
      std::tie(indices[i], indices[i + 1]) = plan.FarPair(index + i);
    }
    const int64_t last = (shape_.rows - 1) / kPanelRows;  // It stands in for one that is missing.
    for (size_t i = 0; i < kCount; ++i) panels[i] = PanelAt(std::min(indices[i], last));
    HWY_ALIGN float sums[kRows * kCount * kPanelRows];
    Panel::template MultiplyFar<kRows>(panels, shape_.columns, inputs_, sums);
    for (size_t i = 0; i < kRows * kCount; ++i) {
      if (indices[i % kCount] > last) continue;
      WriteOutputs<1>(sums + i * kPanelRows, i / kCount, 1, indices[i % kCount] * kPanelRows);
    }
  }

  void Multiply(const ProductTask& task) const {
    for (int64_t index = task.first_panel; index < task.end_panel; index += Panel::kPanels) {
      const Strip strip(PanelAt(index), panel_bytes_,
                        std::min<int64_t>(Panel::kPanels, task.end_panel - index));
      Panel panel(strip, shape_.columns, task.end_token - task.first_token, workspace_);
      ForEachTile<kTokens>(task.first_token, task.end_token,
                           [&](auto rows, int64_t first) HWY_ATTR {
                             constexpr int kRows = decltype(rows)::value;
                             HWY_ALIGN float sums[kRows * kOutputs];
                             PrefetchOutputs(first, kRows, index * kPanelRows);
                             panel.template Multiply<kRows>(InputsOf(first), sums);
                             WriteOutputs<Panel::kPanels>(sums, first, kRows, index * kPanelRows);
                           });
    }
  }

  // Those of the matrix that has `row`.
  HWY_INLINE JoinedOutputs OutputsOf(int64_t row) const {
    JoinedOutputs found{0, product_.outputs};
    for (const JoinedOutputs& later : product_.joined) {
      if (row >= later.first_row) found = later;
    }
    return found;
  }

  // A store that missed the cache would hold up all those of the next tile.
  HWY_INLINE void PrefetchOutputs(int64_t first, int64_t tokens, int64_t first_row) const {
    const auto [start, outputs] = OutputsOf(first_row);
    for (int64_t token = first; token < first + tokens; ++token) {
      PrefetchBytes<kOutputs * sizeof(float)>(outputs.at(first_token_ + token) +
                                              (first_row - start));
    }
  }

  template <int kPanels>
  HWY_NOINLINE void WriteOutputs(const float* sums, int64_t first, int64_t tokens,
                                 int64_t first_row) const {
    const auto [start, outputs] = OutputsOf(first_row);
    for (int64_t token = first; token < first + tokens; ++token, sums += kPanels * kPanelRows) {
      float* to = outputs.at(first_token_ + token) + (first_row - start);
      if (first_row + kPanels * kPanelRows <= shape_.rows) {
        Tile<kPanels>(sums, kPanelRows).Store(to, kPanelRows);
      } else {
        std::copy_n(sums, shape_.rows - first_row, to);
      }
    }
  }

  const Product& product_;
  const WeightShape& shape_;
  int64_t panel_bytes_;
  int64_t first_token_;
  int64_t tokens_;
  int64_t token_inputs_;
  bool encodes_alone_;
  Input* inputs_;
  std::byte* workspace_;
};

}  // namespace

template <typename Panel>
void RunBatches(const Product& product, std::span<std::byte> bytes, Team& team) {
  const ProductScratch scratch = CarveProductScratch(bytes, product.weights.shape.columns, 0);
  for (int64_t first = 0; first < product.tokens; first += kBatchTokens) {
    const int64_t tokens = std::min(kBatchTokens, product.tokens - first);
    BatchRunner<Panel>(product, first, tokens, team.threads(), scratch).Run(bytes, team);
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
