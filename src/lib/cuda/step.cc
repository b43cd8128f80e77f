#include "lib/cuda/step.h"

#include "lib/base/check.h"

namespace kvkeep::cuda {

Step::Step(Arena& arena, cudaMemPool_t pool, cudaStream_t stream,
           std::span<const std::vector<kernels::PagedSequence>> groups)
    : gpu_(arena.gpu()), pool_(pool), stream_(stream), loan_(arena, stream, GatherPages(groups)) {}

Step::~Step() {
  const Gpu::Scope scope(gpu_);
  for (Buffer* buffer : {&pages_, &rows_, &overflowed_, &sinks_, &scratch_}) Free(*buffer);
  for (auto& [key, plan] : plans_) {
    for (Buffer* buffer : {&plan.decode, &plan.prefill, &plan.rows}) Free(*buffer);
  }
}

cudaError_t Step::Append(int32_t group, const kernels::PagedLayer& layer, const InputTensor& keys,
                         const InputTensor& values) {
  return Run([&] {
    if (!has_rows_) {  // Every layer has the same rows, so they are uploaded once.
      std::vector<RowPlace> rows;
      for (const SequencePlace& sequence : sequences_) {
        for (int32_t token = 0; token < sequence.tokens; ++token) {
          const int32_t position = sequence.first_position + token;
          rows.push_back({sequence.first_page + position / layer.block_tokens, position});
        }
      }
      cudaError_t result = Upload(rows_, std::as_bytes(std::span(rows)));
      if (result == cudaSuccess) result = Upload(overflowed_, std::vector<std::byte>(rows.size()));
      if (result != cudaSuccess) return result;
      has_rows_ = true;
    }
    return LaunchAppend(
        {layer, keys, values, PagesOf(group), rows_.As<RowPlace>(), overflowed_.As<uint8_t>()},
        stream_);
  });
}

cudaError_t Step::Attend(int32_t group, const Attention& attention, std::span<const float> sinks) {
  const auto group_heads = static_cast<int32_t>(attention.queries.heads / attention.layer.kv_heads);
  // Layers of one span and one ratio of heads divide their work alike, and share a plan.
  UploadedPlan& plan = plans_[{group, group_heads}];
  return Run([&] {
    cudaError_t result = Upload(sinks_, std::as_bytes(sinks));
    if (result == cudaSuccess && plan.tables.rows == nullptr) {
      result = UploadPlan(attention, group_heads, plan);
    }
    if (result == cudaSuccess) {
      result = Reserve(scratch_, AttentionScratchBytes(attention, plan.tables.partials));
    }
    if (result != cudaSuccess) return result;
    plan.tables.pages = PagesOf(group);
    plan.tables.sinks = sinks.empty() ? nullptr : sinks_.As<float>();
    return LaunchAttention(attention, plan.tables, scratch_.data, stream_);
  });
}

cudaError_t Step::ReadOverflowed(std::vector<uint8_t>& rows) {
  const Gpu::Scope scope(gpu_);
  rows.resize(overflowed_.bytes);
  gpu_.Check(
      cudaMemcpyAsync(rows.data(), overflowed_.data, rows.size(), cudaMemcpyDeviceToHost, stream_));
  gpu_.Check(cudaStreamSynchronize(stream_));
  return Handled(gpu_.fault());
}

std::vector<std::byte*> Step::GatherPages(
    std::span<const std::vector<kernels::PagedSequence>> groups) {
  if (groups.empty()) return {};  // The model has only recurrent layers.
  for (const kernels::PagedSequence& sequence : groups.front()) {
    sequences_.push_back(
        {group_pages_, sequence.first_position, sequence.tokens, sequence.first_row});
    group_pages_ += static_cast<int32_t>(sequence.pages.size());
  }
  std::vector<std::byte*> pages;
  for (const std::vector<kernels::PagedSequence>& group : groups) {
    for (size_t i = 0; i < group.size(); ++i) {
      KVKEEP_CHECK(group[i].pages.size() == groups.front()[i].pages.size());
      pages.insert(pages.end(), group[i].pages.begin(), group[i].pages.end());
    }
  }
  return pages;
}

std::byte* const* Step::PagesOf(int32_t group) const {
  return pages_.As<std::byte*>() + int64_t{group} * group_pages_;
}

cudaError_t Step::Run(const std::function<cudaError_t()>& launch) {
  return loan_.Use([&](std::span<std::byte* const> changed_pages) {
    const cudaError_t result = Upload(pages_, std::as_bytes(changed_pages));
    return result == cudaSuccess ? launch() : result;
  });
}

cudaError_t Step::UploadPlan(const Attention& attention, int32_t group_heads,
                             UploadedPlan& uploaded) {
  const AttentionPlan plan = PlanAttention(sequences_, attention.span, group_heads);
  for (const auto& [buffer, bytes] :
       {std::pair{&uploaded.decode, std::as_bytes(std::span(plan.decode))},
        {&uploaded.prefill, std::as_bytes(std::span(plan.prefill))},
        {&uploaded.rows, std::as_bytes(std::span(plan.rows))}}) {
    if (const cudaError_t result = Upload(*buffer, bytes); result != cudaSuccess) return result;
  }
  uploaded.tables = {.decode = {uploaded.decode.As<AttentionTask>(), plan.decode.size()},
                     .prefill = {uploaded.prefill.As<AttentionTask>(), plan.prefill.size()},
                     .rows = uploaded.rows.As<RowPartials>(),
                     .partials = plan.partials};
  return cudaSuccess;
}

cudaError_t Step::Reserve(Buffer& buffer, size_t bytes) {
  if (bytes <= buffer.bytes) return cudaSuccess;
  Free(buffer);
  void* data = nullptr;
  const cudaError_t result = cudaMallocFromPoolAsync(&data, bytes, pool_, stream_);
  if (result == cudaSuccess) buffer = {static_cast<std::byte*>(data), bytes};
  return result;
}

// The runtime has read memory that is not pinned by the time it returns.
cudaError_t Step::Upload(Buffer& buffer, std::span<const std::byte> bytes) {
  const cudaError_t result = Reserve(buffer, bytes.size());
  if (result != cudaSuccess || bytes.empty()) return result;
  return cudaMemcpyAsync(buffer.data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_);
}

void Step::Free(Buffer& buffer) {
  if (buffer.data != nullptr) gpu_.Check(cudaFreeAsync(std::exchange(buffer, {}).data, stream_));
}

}  // namespace kvkeep::cuda
