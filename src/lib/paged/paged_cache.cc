#include "kvkeep/paged_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "lib/engine/factory.h"
#include "lib/manager/shared_constants.h"
#include "lib/paged/shared_core.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxThreads = 512;
constexpr int32_t kMaxCalibratedTokens = 1 << 21;  // Their tables grow with the longest sequence.
constexpr size_t kMaxLayerGroups = 256;            // A block's key has a byte for its group.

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
  if (layout.groups().size() > kMaxLayerGroups) {
    return Fail(ErrorCode::kUnsupported,
                fmt::format("the layers have more than {} different spans", kMaxLayerGroups));
  }
  if (options.kv_cache_bytes < layout.PeakBytes(1, 1)) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("kv_cache_bytes is {}, but one block of {} tokens takes {}",
                            options.kv_cache_bytes, layout.block_tokens(), layout.PeakBytes(1, 1)),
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
          .max_model_len = layout.LongestSequence(
              options.kv_cache_bytes, 1, calibrated ? kMaxCalibratedTokens : kMaxSequenceTokens),
          .identity = options.model_identity,
          .kv_constants = calibrated ? options.kv_constants : ""};
}

}  // namespace

Result<std::unique_ptr<PagedCache>> PagedCache::Create(const Layout& layout,
                                                       const PagedCacheOptions& options) {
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

  const EngineOptions engine_options{.kv_cache_bytes = options.kv_cache_bytes,
                                     .enable_prefix_caching = options.enable_prefix_caching,
                                     .tiers = options.tiers,
                                     .cache_ttl = options.cache_ttl,
                                     .cache_quota_bytes = options.cache_quota_bytes,
                                     .numerics_id = options.numerics_id,
                                     .on_notice = options.on_notice};
  Result<TierBackends> backends = EngineFactory::OpenTiers(info, engine_options);
  if (!backends) return Fail(backends.error());
  // A store's constants are filed under the fingerprint, so a device has to come first.
  ShareKvConstants(info, engine_options, *backends, [&](std::string_view stored) {
    return parse(stored).map([&](kernels::KvTransforms transforms) {
      device->reset();
      shared->transforms() = std::move(transforms);
      info.kv_constants = stored;
      device = open_device();
    });
  });
  if (!device) return Fail(device.error());
  shared->Open(std::make_unique<PagedCore>(info, engine_options, options.location,
                                           std::move(*device), std::move(*backends)));
  return std::unique_ptr<PagedCache>(new PagedCache(std::move(shared)));
}

PagedCache::PagedCache(std::shared_ptr<SharedCore> shared) : shared_(std::move(shared)) {}

PagedCache::~PagedCache() { Close(); }

const Layout& PagedCache::layout() const { return shared_->layout(); }

Result<Allocation> PagedCache::Allocate(std::span<const Token> tokens,
                                        const SequenceOptions& options) {
  return shared_->With([&](PagedCore& core) { return core.Allocate(tokens, options); });
}

Status PagedCache::Extend(SequenceId id, std::span<const Token> tokens) {
  return shared_->With([&](PagedCore& core) { return core.Extend(id, tokens); });
}

Result<SequenceId> PagedCache::Fork(SequenceId id) {
  return shared_->With([&](PagedCore& core) { return core.Fork(id); });
}

Status PagedCache::Free(SequenceId id) {
  return shared_->With([&](PagedCore& core) { return core.Free(id); });
}

Result<SequenceLength> PagedCache::Length(SequenceId id) const {
  return shared_->With([&](PagedCore& core) { return core.Length(id); });
}

Result<PagedStep> PagedCache::BeginStep(std::span<const StepPart> parts, void* stream) {
  return shared_->With([&](PagedCore& core) -> Result<PagedStep> {
    const Result<OpenStep*> open = core.BeginStep(parts, stream);
    if (!open) return Fail(open.error());
    return PagedStep(std::make_unique<PagedStep::State>(shared_, *open));
  });
}

Status PagedCache::Flush(std::chrono::milliseconds timeout) {
  return shared_->With([&](PagedCore& core) { return core.Flush(timeout); });
}

Result<ErasureReport> PagedCache::Erase(const std::string& tenant) {
  return shared_->With([&](PagedCore& core) { return Result<ErasureReport>(core.Erase(tenant)); });
}

Status PagedCache::ResetPrefixCache() {
  return shared_->With([](PagedCore& core) {
    core.ResetPrefixCache();
    return Status();
  });
}

Result<PagedCacheStats> PagedCache::stats() const {
  return shared_->With([](PagedCore& core) { return Result<PagedCacheStats>(core.stats()); });
}

void PagedCache::Close() { shared_->Close(); }

}  // namespace kvkeep
