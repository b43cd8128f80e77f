// A PagedCache's pages in the host's memory, and the threads that run the kernels on them.
#include <algorithm>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "lib/attention/attention.h"
#include "lib/attention/kv_constants.h"
#include "lib/attention/numerics.h"
#include "lib/attention/paged_sequences.h"
#include "lib/base/digest.h"
#include "lib/cache/kv_cache.h"
#include "lib/memory/buffer.h"
#include "lib/paged/page_device.h"
#include "lib/paged/tensors.h"
#include "lib/team/team.h"

namespace kvkeep {
namespace {

// Less work than this is over before another thread could wake: elements to store, and products.
constexpr int64_t kMinSharedElements = 1 << 16;
constexpr int64_t kMinSharedProducts = 1 << 20;

// A team for steps that several threads may run at once. Thread-safe.
class SharedTeam {
 public:
  explicit SharedTeam(int32_t threads) : team_(threads) {}

  int32_t threads() const { return team_.threads(); }

  // Runs on the caller's thread alone unless the work is `worth_sharing` and the team is idle. No
  // kernel's result depends on which it is.
  void Run(bool worth_sharing, const std::function<void(kernels::Team&)>& kernel) {
    std::unique_lock in_use(in_use_, std::defer_lock);
    kernels::Team alone(1);
    kernel(worth_sharing && in_use.try_lock() ? team_ : alone);
  }

 private:
  kernels::Team team_;
  std::mutex in_use_;
};

struct Workspace {
  kernels::Buffer scratch;
  std::vector<float> inputs;
  std::vector<float> outputs;
};

class CpuDevice final : public PageDevice {
 public:
  CpuDevice(const Layout& layout, const kernels::KvTransforms& transforms, PageArena arena,
            int32_t threads)
      : layout_(layout),
        transforms_(transforms),
        pages_(std::make_shared<Pages>(std::move(arena))),
        team_(threads) {}

  Pages& pages() override { return *pages_; }

  std::string numerics_id() const override {
    const Digest digest = Hasher()
                              .Add("kernel version", kernels::kKernelVersion)
                              .Add("instruction set", kernels::TargetName())
                              .Finish();
    return ToHex(std::span(digest).first(8));
  }

  Result<std::unique_ptr<DeviceStep>> Prepare(std::span<const StepSequence> step,
                                              void* stream) override;

 private:
  class Step;

  // Each open step has one, and leaves it for the next.
  Workspace TakeWorkspace() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(spare_, {});
  }

  void LeaveWorkspace(Workspace workspace) {
    const std::scoped_lock lock(mutex_);
    spare_ = std::move(workspace);
  }

  const Layout& layout_;
  const kernels::KvTransforms& transforms_;
  const std::shared_ptr<Pages> pages_;
  SharedTeam team_;
  std::mutex mutex_;
  Workspace spare_;
};

class CpuDevice::Step final : public DeviceStep {
 public:
  Step(CpuDevice& device, std::span<const StepSequence> step)
      : device_(device), workspace_(device.TakeWorkspace()), sequences_(SequencesByGroup(step)) {
    for (const StepSequence& sequence : step) {
      const auto tokens = static_cast<int32_t>(sequence.tokens.size());
      longest_ = std::max(longest_, sequence.first_position + tokens);
      overflowed_.resize(overflowed_.size() + tokens);
    }
    for (auto& group : sequences_) kernels::GroupSharers(group, device.layout_.block_tokens());
  }

  ~Step() override { device_.LeaveWorkspace(std::move(workspace_)); }

  Status Append(int32_t layer, const InputTensor& keys, const InputTensor& values) override {
    Store(layer, keys, kernels::AppendKeys);
    if (values.data != nullptr) Store(layer, values, kernels::AppendValues);
    return {};
  }

  Status Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                const AttendOptions& options) override {
    const LayerPlacement& placement = device_.layout_.layers()[layer];
    const kernels::Attention attention{
        .layer = Paged(layer),
        .span = placement.shape.span,
        .heads = static_cast<int32_t>(queries.heads),
        .scale = *options.scale,
        .soft_cap = options.soft_cap,
        .max_alibi_bias = options.max_alibi_bias,
        .sinks = options.sinks.empty() ? nullptr : options.sinks.data(),
        .sequences = sequences_[placement.group],
        .queries = ReadAsFloats(queries, workspace_.inputs),
        .outputs = FloatsFor(outputs, workspace_.outputs)};
    const int64_t bytes = kernels::AttentionScratchBytes(attention.layer, attention.heads, longest_,
                                                         device_.team_.threads());
    if (std::ssize(workspace_.scratch.bytes()) < bytes) workspace_.scratch = kernels::Buffer(bytes);
    device_.team_.Run(
        queries.rows * queries.heads * queries.dim >= kMinSharedProducts / longest_,
        [&](kernels::Team& team) { kernels::Attend(attention, workspace_.scratch.bytes(), team); });
    RoundInto(outputs, workspace_.outputs);
    return {};
  }

  std::shared_ptr<const void> memory() const override { return device_.pages_; }
  std::span<const uint8_t> overflowed() const override { return overflowed_; }

 private:
  kernels::PagedLayer Paged(int32_t layer) const {
    return device_.transforms_.View(device_.layout_, layer);
  }

  void Store(int32_t layer, const InputTensor& tensor, decltype(kernels::AppendKeys)& append) {
    const kernels::PagedLayer paged = Paged(layer);
    const auto& sequences = sequences_[device_.layout_.layers()[layer].group];
    const kernels::HeadsView<const float> rows = ReadAsFloats(tensor, workspace_.inputs);
    device_.team_.Run(
        tensor.rows * tensor.heads * tensor.dim >= kMinSharedElements,
        [&](kernels::Team& team) { append(paged, sequences, rows, team, overflowed_); });
  }

  CpuDevice& device_;
  Workspace workspace_;
  std::vector<std::vector<kernels::PagedSequence>> sequences_;  // [layer group]
  std::vector<uint8_t> overflowed_;                             // [row]
  int32_t longest_ = 0;
};

Result<std::unique_ptr<DeviceStep>> CpuDevice::Prepare(std::span<const StepSequence> step,
                                                       void* stream) {
  if (stream != nullptr) {
    return Fail(ErrorCode::kInvalidArgument, "a cache on the CPU takes no stream", "stream");
  }
  return std::make_unique<Step>(*this, step);
}

}  // namespace

Result<std::unique_ptr<PageDevice>> OpenCpuDevice(const Layout& layout,
                                                  const PagedCacheOptions& options,
                                                  const kernels::KvTransforms& transforms,
                                                  int32_t /*max_tokens*/) {
  Result<PageArena> arena = PageArena::Create(SizeClassBytes(layout), options.kv_cache_bytes);
  if (!arena) return Fail(arena.error());
  return std::make_unique<CpuDevice>(layout, transforms, std::move(*arena), options.threads);
}

}  // namespace kvkeep
