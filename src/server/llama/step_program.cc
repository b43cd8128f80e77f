#include "server/llama/step_program.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "server/llama/ggml_operations.h"
#include "server/llama/state_nodes.h"
#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

// A closure is prefetched this many instructions before it is called.
constexpr size_t kPrefetchDistance = 2;
// A product is joined by others up to this many nodes later: past biases, norms and RoPE.
constexpr size_t kJoinDistance = 12;
// M-RoPE has this many positions for a token. For text they are the same, but the last is zero.
constexpr size_t kRopeSections = 4;

bool UsesCache(const ggml_tensor* node) {
  return IsAppend(node) || node->op == GGML_OP_FLASH_ATTN_EXT || IsRecurrence(node);
}

// kvkeep's operations do not read libllama's masks, nor its places in its cache and state.
bool Reads(const ggml_tensor* node, int source) {
  if (node->src[source] == nullptr) return false;
  if (IsAppend(node)) return source == 0;
  if (node->op == GGML_OP_FLASH_ATTN_EXT) return source == 0 || source > 3;
  return node->op != GGML_OP_SSM_SCAN || source < 6;
}

// Those on which the cache or `logits` depend, the last first.
std::vector<const ggml_tensor*> NeededNodes(std::span<const ggml_tensor* const> nodes,
                                            const ggml_tensor* logits) {
  std::vector<const ggml_tensor*> needed;
  std::unordered_set<const ggml_tensor*> read;
  read.reserve(nodes.size());
  for (auto next = nodes.rbegin(); next != nodes.rend(); ++next) {
    const ggml_tensor* node = *next;
    if (node != logits && !read.contains(Root(node)) && !UsesCache(node)) continue;
    needed.push_back(node);
    for (int source = 0; source < GGML_MAX_SRC; ++source) {
      if (Reads(node, source)) read.insert(Root(node->src[source]));
    }
  }
  return needed;
}

bool Overlap(const ggml_tensor* a, const ggml_tensor* b) {
  const auto start = [](const ggml_tensor* tensor) {
    return std::bit_cast<uintptr_t>(tensor->data);
  };
  return start(a) < start(b) + ggml_nbytes(b) && start(b) < start(a) + ggml_nbytes(a);
}

// Whether `node` may run before `earlier`, or with it. libllama gives a result the memory of
// tensors that are dead by its own turn. Operations on the cache use more than their nodes say.
bool MayPass(const ggml_tensor* node, const ggml_tensor* earlier) {
  const auto uses = [](const ggml_tensor* reader, const ggml_tensor* written) {
    return std::ranges::any_of(reader->src, [&](const ggml_tensor* source) {
      return source != nullptr && Overlap(source, written);
    });
  };
  return !UsesCache(earlier) && !JoinsState(earlier) && !Overlap(node, earlier) &&
         !uses(earlier, node) && !uses(node, earlier);
}

// Takes the next node from `left`, where that is the last, and those that can be joined to it.
std::vector<const ggml_tensor*> TakeJoined(std::vector<const ggml_tensor*>& left,
                                           const Operations& operations) {
  std::vector joined = {left.back()};
  const size_t reach = IsProduct(joined[0]) ? std::min(kJoinDistance, left.size() - 1) : 0;
  for (size_t distance = 1; distance <= reach; ++distance) {
    const ggml_tensor* node = left[left.size() - 1 - distance];
    if (!IsProduct(node)) continue;
    joined.push_back(node);
    const auto may_pass = [&](const ggml_tensor* earlier) { return MayPass(node, earlier); };
    if (!operations.CanJoin(joined) ||
        !std::ranges::all_of(std::span(left).last(distance), may_pass)) {
      joined.pop_back();
      break;
    }
  }
  for (const ggml_tensor* node : joined) {
    left.erase(std::ranges::find(left.rbegin(), left.rend(), node).base() - 1);
  }
  return joined;
}

// Which of `rows` the input that `node` reads at `source` stands for. Null if none.
std::vector<int32_t> StepRows::* MeaningOf(const ggml_tensor* node, int source,
                                           const StepRows& rows) {
  const ggml_tensor* input = Root(node->src[source]);
  if (input->type != GGML_TYPE_I32 || source != 1) return nullptr;
  const std::span<const int32_t> given(RowAt<int32_t>(input, 0), ggml_nelements(input));
  if (node->op == GGML_OP_ROPE) {
    const size_t count = rows.positions.size();
    return given.size() == count || given.size() == kRopeSections * count ? &StepRows::positions
                                                                          : nullptr;
  }
  if (node->op != GGML_OP_GET_ROWS) return nullptr;
  if (std::string_view(input->name) == "inp_tokens") {
    return std::ranges::equal(given, rows.tokens) ? &StepRows::tokens : nullptr;
  }
  const bool picks_activations =
      Root(node->src[0])->op != GGML_OP_NONE && node->src[0]->ne[1] == std::ssize(rows.tokens);
  return picks_activations && std::ranges::equal(given, rows.outputs) ? &StepRows::outputs
                                                                      : nullptr;
}

}  // namespace

Result<StepProgram> StepProgram::Compile(std::span<const ggml_tensor* const> nodes,
                                         const StepRows& rows, Operations& operations,
                                         Expected expected) {
  StepProgram program;
  program.rows_ = rows.tokens.size();
  const ggml_tensor* logits = nullptr;
  if (!rows.outputs.empty()) {
    logits = nodes.empty() ? nullptr : nodes.back();
    if (logits == nullptr || !HasFloatRows(logits) || logits->ne[0] != expected.vocab_size ||
        logits->ne[1] != std::ssize(rows.outputs)) {
      return Fail(ErrorCode::kUnsupported, "its graph does not end with logits");
    }
    for (int64_t row = 0; row < logits->ne[1]; ++row) {
      program.logits_.emplace_back(RowAt<float>(logits, row), expected.vocab_size);
    }
  }

  std::vector<const ggml_tensor*> needed = NeededNodes(nodes, logits);
  if (const auto found = std::ranges::count_if(needed, UsesCache); found != expected.cache_nodes) {
    return Fail(ErrorCode::kInternal,
                fmt::format("llama.cpp's graph has {} of the {} nodes that use the cache", found,
                            expected.cache_nodes));
  }
  std::vector<Instruction>& instructions = program.instructions_;
  instructions.reserve(needed.size());
  size_t without_next = 0;  // The first instruction whose next product is not known yet.
  while (!needed.empty()) {
    const std::vector<const ggml_tensor*> joined = TakeJoined(needed, operations);
    const ggml_tensor* node = joined[0];
    Result<Operation> operation =
        joined.size() > 1 ? operations.ForJoined(joined) : operations.For(node);
    if (!operation) return Fail(operation.error());
    if (const std::span weights = operations.WeightsToReadAhead(joined); !weights.empty()) {
      while (without_next < instructions.size())
        instructions[without_next++].next_weights = weights;
    }
    instructions.push_back({.operation = *operation ? *std::move(operation) : OnGgml(node),
                            .output = static_cast<float*>(node->data)});
    program.AddInputsOf(node, rows);
  }
  return program;
}

void StepProgram::AddInputsOf(const ggml_tensor* node, const StepRows& rows) {
  for (int source = 0; source < GGML_MAX_SRC; ++source) {
    if (!Reads(node, source)) continue;
    const ggml_tensor* root = Root(node->src[source]);
    if (root->op != GGML_OP_NONE || !InStepMemory(root)) continue;
    const Input input{MeaningOf(node, source, rows),
                      {RowAt<int32_t>(root, 0), static_cast<size_t>(ggml_nelements(root))}};
    const auto is_same = [&](const Input& other) {
      return other.place.data() == input.place.data();
    };
    if (input.source == nullptr) {
      reusable_ = false;
    } else if (std::ranges::none_of(inputs_, is_same)) {
      inputs_.push_back(input);
    }
  }
}

const std::vector<std::span<const float>>& StepProgram::Run(const StepRows& rows,
                                                            kernels::Team& team) const {
  for (const auto& [source, place] : inputs_) {
    const std::vector<int32_t>& values = rows.*source;
    const size_t copies = place.size() == values.size() ? 1 : kRopeSections - 1;
    auto to = place.begin();
    for (size_t copy = 0; copy < copies; ++copy) to = std::ranges::copy(values, to).out;
    std::fill(to, place.end(), 0);
  }
  for (size_t index = 0; index < instructions_.size(); ++index) {
    if (index + 2 * kPrefetchDistance < instructions_.size()) {
      __builtin_prefetch(&instructions_[index + 2 * kPrefetchDistance]);
      instructions_[index + kPrefetchDistance].operation.Prefetch();
    }
    const Instruction& instruction = instructions_[index];
    team.ReadAhead(instruction.next_weights);
    instruction.operation(instruction.output, team);
  }
  return logits_;
}

}  // namespace kvkeep
