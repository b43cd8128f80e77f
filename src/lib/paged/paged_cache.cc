// PagedCache and PagedStep are handles on one PagedCore, which either may outlive.
#include "kvkeep/paged_cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lib/paged/core.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxThreads = 512;
constexpr int32_t kMaxCalibratedTokens = 1 << 21;  // Their tables grow with the longest sequence.

Status CheckPagedOptions(const Layout& layout, const PagedCacheOptions& options) {
  if (options.model_identity.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "model_identity is empty: it must tell this model's weights from any other's",
                "model_identity");
  }
  if (options.threads < 1 || options.threads > kMaxThreads) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("threads must be from 1 to {}, not {}", kMaxThreads, options.threads),
                "threads");
  }
  if (const int64_t least = PagedBytesFor(layout, 1); options.kv_cache_bytes < least) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("kv_cache_bytes is {}, but one block of {} tokens{} takes {}",
                    options.kv_cache_bytes, layout.block_tokens(),
                    layout.has_state() ? ", with the state before and after it," : "", least),
        "kv_cache_bytes");
  }
  return {};
}

Result<std::unique_ptr<PageDevice>> OpenPageDevice(const Layout& layout,
                                                   const PagedCacheOptions& options,
                                                   const kernels::KvTransforms& transforms,
                                                   int32_t max_tokens) {
  if (options.location == Location()) return OpenCpuDevice(layout, options, transforms, max_tokens);
  if (options.location.kind == Location::Kind::kCpu) {
    return Fail(ErrorCode::kInvalidArgument, "the CPU's index must be 0", "location");
  }
  return OpenCudaDevice(layout, options, transforms, max_tokens);
}

// All but the fingerprint, which is the device's.
ModelInfo DescribeModel(const Layout& layout, const PagedCacheOptions& options) {
  const bool calibrated = !options.kv_constants.empty() && layout.quantised();
  return {.layout = layout,
          .max_model_len =
              layout.LongestSequence(options.kv_cache_bytes - layout.StateBytes(), 1,
                                     calibrated ? kMaxCalibratedTokens : kMaxSequenceTokens),
          .identity = options.model_identity,
          .kv_constants = calibrated ? options.kv_constants : ""};
}

Status FirstUncommitted(std::span<const Status> statuses) {
  const auto failed = [](const Status& status) { return !status; };
  const auto first = std::ranges::find_if(statuses, failed);
  if (first == statuses.end()) return {};
  return Fail(first->error().code,
              fmt::format("{} of the step's {} sequences could not be committed. In part {}, {}",
                          std::ranges::count_if(statuses, failed), statuses.size(),
                          first - statuses.begin(), first->error().message));
}

}  // namespace

// The core as a cache and its steps share it: any of them may be in use, on any thread, when it
// closes.
class SharedCore {
 public:
  explicit SharedCore(Layout layout) : layout_(std::move(layout)) {}

  const Layout& layout() const { return layout_; }

  // To be changed only while no device refers to them.
  kernels::KvTransforms& transforms() { return transforms_; }

  // Once, before it is shared. The core may refer to layout() and transforms().
  void Open(std::unique_ptr<PagedCore> core) { core_ = std::move(core); }

  // Calls `use`, which returns a Result, on the core, and keeps that open meanwhile.
  template <typename Use, typename... Args>
  std::invoke_result_t<Use, PagedCore&, const Args&...> With(const Use& use, const Args&... args) {
    if (forked()) {
      return Fail(ErrorCode::kUnavailable,
                  "the cache belongs to the parent of this process: make a new one after a fork");
    }
    if (!closing_) {
      const std::shared_lock lock(mutex_);
      if (core_) return std::invoke(use, *core_, args...);
    }
    return Fail(ErrorCode::kUnavailable, "the cache is closed");
  }

  void Close() {
    if (forked()) {
      // Its threads are not in this process, and its files are the parent's to write.
      [[maybe_unused]] const PagedCore* abandoned = core_.release();
      return;
    }
    closing_ = true;  // Or a stream of calls could keep the mutex shared for ever.
    const std::scoped_lock lock(mutex_);
    core_.reset();
  }

 private:
  bool forked() const { return getpid() != process_; }

  const Layout layout_;
  kernels::KvTransforms transforms_;
  const pid_t process_ = getpid();
  std::atomic<bool> closing_ = false;
  std::shared_mutex mutex_;
  std::unique_ptr<PagedCore> core_;
};

struct PagedStep::State {
  State(std::shared_ptr<SharedCore> core, OpenStep* step)
      : shared(std::move(core)), open(step), rows(step->rows()) {}

  // Calls `use` with the core and the step, unless either has ended. One thread does at a time.
  template <typename Use>
  auto With(const Use& use) {
    return shared->With([&](PagedCore& core) -> std::invoke_result_t<Use, PagedCore&, OpenStep&> {
      const std::scoped_lock lock(mutex);
      if (open == nullptr) return Fail(ErrorCode::kInvalidArgument, "the step has ended", "step");
      return use(core, *open);
    });
  }

  const std::shared_ptr<SharedCore> shared;
  OpenStep* open;  // The core's. Null once the step has ended.
  const int32_t rows;
  std::mutex mutex;
};

Result<std::unique_ptr<PagedCache>> PagedCache::Create(const Layout& layout,
                                                       const PagedCacheOptions& options) {
  return PagedCacheFactory::Create(layout, options, std::nullopt, nullptr);
}

Result<std::unique_ptr<PagedCache>> PagedCacheFactory::Create(const Layout& layout,
                                                              const PagedCacheOptions& options,
                                                              std::optional<TierBackends> backends,
                                                              SimulatedWait wait) {
  if (Status valid = CheckPagedOptions(layout, options); !valid) return Fail(valid.error());
  auto shared = std::make_shared<SharedCore>(layout);
  ModelInfo info = DescribeModel(layout, options);
  const auto parse = [&](std::string_view constants) {
    return kernels::KvTransforms::Parse(constants, layout, info.max_model_len);
  };
  const auto open_device = [&] {
    return OpenPageDevice(shared->layout(), options, shared->transforms(), info.max_model_len);
  };
  if (!info.kv_constants.empty()) {
    Result<kernels::KvTransforms> transforms = parse(info.kv_constants);
    if (!transforms) return Fail(transforms.error());
    shared->transforms() = std::move(*transforms);
  }
  Result<std::unique_ptr<PageDevice>> device = open_device();
  if (!device) return Fail(device.error());
  info.numerics_id = (*device)->numerics_id();

  KvManagerOptions manager_options = CommonOptionsOf(options);
  manager_options.steps_can_abort = true;
  // Nobody can ask it why a prompt missed, so its history serves only to place checkpoints.
  if (!layout.has_state()) manager_options.history.prompt_bytes = 0;
  Result<TierBackends> tiers = backends ? std::move(*backends) : OpenTiers(info, manager_options);
  if (!tiers) return Fail(tiers.error());
  // A store's constants are filed under the fingerprint, so a device has to come first.
  ShareKvConstants(info, manager_options, *tiers, [&](std::string_view stored) {
    return parse(stored).map([&](kernels::KvTransforms transforms) {
      device->reset();
      shared->transforms() = std::move(transforms);
      info.kv_constants = stored;
      device = open_device();
    });
  });
  if (!device) return Fail(device.error());
  shared->Open(std::make_unique<PagedCore>(info, manager_options, options.location,
                                           std::move(*device), std::move(*tiers), std::move(wait)));
  return std::unique_ptr<PagedCache>(new PagedCache(std::move(shared)));
}

void PagedCacheFactory::CheckInvariants(const PagedCache& cache) {
  std::ignore = cache.shared_->With(&PagedCore::CheckInvariants);
}

PagedCache::PagedCache(std::shared_ptr<SharedCore> shared) : shared_(std::move(shared)) {}

PagedCache::~PagedCache() { Close(); }

const Layout& PagedCache::layout() const { return shared_->layout(); }

Result<Allocation> PagedCache::Allocate(std::span<const Token> tokens,
                                        const SequenceOptions& options) {
  return shared_->With(&PagedCore::Allocate, tokens, options);
}

Status PagedCache::Extend(SequenceId id, std::span<const Token> tokens) {
  return shared_->With(&PagedCore::Extend, id, tokens);
}

Result<SequenceId> PagedCache::Fork(SequenceId id) { return shared_->With(&PagedCore::Fork, id); }

Status PagedCache::Free(SequenceId id) { return shared_->With(&PagedCore::Free, id); }

Result<SequenceLength> PagedCache::Length(SequenceId id) const {
  return shared_->With(&PagedCore::Length, id);
}

Result<PagedStep> PagedCache::BeginStep(std::span<const StepPart> parts, void* stream) {
  return shared_->With([&](PagedCore& core) -> Result<PagedStep> {
    const Result<OpenStep*> open = core.BeginStep(parts, stream);
    if (!open) return Fail(open.error());
    return PagedStep(std::make_unique<PagedStep::State>(shared_, *open));
  });
}

Status PagedCache::Flush(std::chrono::milliseconds timeout) {
  return shared_->With(&PagedCore::Flush, timeout);
}

Result<ErasureReport> PagedCache::Erase(const std::string& tenant) {
  return shared_->With(&PagedCore::Erase, tenant);
}

Status PagedCache::ResetPrefixCache() { return shared_->With(&PagedCore::ResetPrefixCache); }

Result<PagedCacheStats> PagedCache::stats() const { return shared_->With(&PagedCore::stats); }

void PagedCache::Close() { shared_->Close(); }

PagedStep::PagedStep(std::unique_ptr<State> state) : state_(std::move(state)) {}

PagedStep::PagedStep(PagedStep&& other) noexcept = default;

PagedStep& PagedStep::operator=(PagedStep&& other) noexcept {
  if (this != &other) {
    Abort();
    state_ = std::move(other.state_);
  }
  return *this;
}

PagedStep::~PagedStep() { Abort(); }

int32_t PagedStep::rows() const { return state_->rows; }

std::span<const StepSequence> PagedStep::sequences() const {
  const auto views = [](PagedCore& /*core*/, OpenStep& step) {
    return Result<std::span<const StepSequence>>(step.TakePageTables());
  };
  return state_->With(views).value_or(std::span<const StepSequence>());
}

std::vector<StepSequence> PagedStep::parts() const {
  const auto copies = [](PagedCore& /*core*/, const OpenStep& step) {
    std::vector<StepSequence> parts(step.sequences().begin(), step.sequences().end());
    for (StepSequence& part : parts) {
      part.page_tables = {};
      part.states = {};
    }
    return Result<std::vector<StepSequence>>(std::move(parts));
  };
  return state_->With(copies).value_or(std::vector<StepSequence>());
}

Status PagedStep::Append(int32_t layer, const InputTensor& keys, const InputTensor& values) {
  return state_->With(
      [&](PagedCore& /*core*/, OpenStep& step) { return step.Append(layer, keys, values); });
}

Result<std::vector<LayerPages>> PagedStep::MapLayer(int32_t layer) {
  return state_->With([&](PagedCore& /*core*/, OpenStep& step) { return step.MapLayer(layer); });
}

Result<std::vector<LayerState>> PagedStep::MapState(int32_t state_layer) {
  return state_->With(
      [&](PagedCore& /*core*/, OpenStep& step) { return step.MapState(state_layer); });
}

Result<std::shared_ptr<const void>> PagedStep::HoldMemory() const {
  return state_->With([](PagedCore& /*core*/, const OpenStep& step) {
    return Result<std::shared_ptr<const void>>(step.memory());
  });
}

Status PagedStep::Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                         const AttendOptions& options) {
  return state_->With([&](PagedCore& /*core*/, OpenStep& step) {
    return step.Attend(layer, queries, outputs, options);
  });
}

Status PagedStep::Commit() {
  return state_->With([&](PagedCore& core, OpenStep& step) {
    return step.Finish().and_then([&](const std::vector<Status>& statuses) {
      core.EndStep(*std::exchange(state_->open, nullptr), statuses);
      return FirstUncommitted(statuses);
    });
  });
}

void PagedStep::Abort() {
  if (!state_) return;
  std::ignore = state_->With([&](PagedCore& core, OpenStep& /*step*/) {
    core.EndStep(*std::exchange(state_->open, nullptr));
    return Status();
  });
}

}  // namespace kvkeep
