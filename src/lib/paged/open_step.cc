#include "lib/paged/open_step.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "lib/attention/paged_sequences.h"
#include "lib/paged/tensors.h"

namespace kvkeep {
namespace {

tl::unexpected<Error> NotAppended(int64_t layer) {
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("layer {} has not been appended in this step", layer), "layer");
}

}  // namespace

OpenStep::OpenStep(const Layout& layout, Location location, std::vector<GroupChunk> chunks,
                   Instant now)
    : layout_(layout),
      location_(location),
      chunks_(std::move(chunks)),
      began_at_(now),
      appended_(layout.layers().size()),
      state_mapped_(layout.state_layers().size()) {
  for (const GroupChunk& chunk : chunks_) rows_ += chunk.tokens;
}

Status OpenStep::Prepare(const KvManager& manager, PageDevice& device, void* stream) {
  sequences_ = manager.MapPages(chunks_, views_);
  return device.Prepare(sequences_, stream).map([this](std::unique_ptr<DeviceStep> kernels) {
    kernels_ = std::move(kernels);
  });
}

Status OpenStep::Append(int32_t layer, const InputTensor& keys, const InputTensor& values) {
  if (Status known = NameLayer(layer); !known) return known;
  return CheckAppend({layout_.layers()[layer].shape, rows_, location_}, keys, values)
      .and_then([&] { return kernels_->Append(layer, keys, values); })
      .map([&] { appended_[layer] = true; });
}

Result<std::vector<LayerPages>> OpenStep::MapLayer(int32_t layer) {
  const Status ready = NameLayer(layer).and_then([&] { return kernels_->Map(); });
  if (!ready) return Fail(ready.error());
  appended_[layer] = true;
  const auto& [shape, group, offset_bytes, first_offset_bytes] = layout_.layers()[layer];
  std::vector<LayerPages> mapped;
  for (const StepSequence& sequence : sequences_) {
    LayerPages& pages = mapped.emplace_back();
    for (const std::byte* page : sequence.page_tables[group]) {
      std::byte* block = kernels_->Follow(page);
      const bool first = pages.empty();
      const size_t bytes = layout_.block_tokens() *
                           (first ? shape.first_block_bytes_per_token() : shape.bytes_per_token());
      pages.push_back(block ? std::span(block + (first ? first_offset_bytes : offset_bytes), bytes)
                            : std::span<std::byte>());
    }
  }
  return mapped;
}

Result<std::vector<LayerState>> OpenStep::MapState(int32_t state_layer) {
  layer_named_ = true;
  const Status ready =
      CheckStateLayer(layout_, state_layer).and_then([&] { return kernels_->Map(); });
  if (!ready) return Fail(ready.error());
  state_mapped_[state_layer] = true;
  const StatePlacement& placement = layout_.state_layers()[state_layer];
  const auto part_of = [&](const std::byte* block) {
    if (block == nullptr) return std::span<std::byte>();
    return std::span(kernels_->Follow(block) + placement.offset_bytes,
                     static_cast<size_t>(placement.bytes));
  };
  std::vector<LayerState> mapped;
  mapped.reserve(sequences_.size());
  for (const StepSequence& sequence : sequences_) {
    const StatePages& blocks = sequence.states[placement.group];
    mapped.push_back({part_of(blocks.before), part_of(blocks.after)});
  }
  return mapped;
}

Status OpenStep::Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                        AttendOptions options) {
  if (Status known = NameLayer(layer); !known) return known;
  if (!appended_[layer]) return NotAppended(layer);
  const LayerShape& shape = layout_.layers()[layer].shape;
  if (!options.scale) options.scale = 1 / std::sqrt(static_cast<float>(shape.key_dim));
  return CheckAttend({shape, rows_, location_}, queries, outputs, options).and_then([&] {
    return kernels_->Attend(layer, queries, outputs, options);
  });
}

Result<std::vector<Status>> OpenStep::Finish() {
  return CheckAllStored().and_then([&] { return kernels_->Finish(); }).map([&] {
    return OverflowsBySequence(sequences_, kernels_->overflowed());
  });
}

Status OpenStep::CheckAllStored() const {
  // A GPU's pages must be mapped, to order the caller's kernels after the pool's copies.
  if (page_tables_taken_ && !layer_named_ && location_.kind == Location::Kind::kCpu) return {};
  const auto layer = std::find(appended_.begin(), appended_.end(), false);
  if (layer != appended_.end()) return NotAppended(layer - appended_.begin());
  const auto state = std::find(state_mapped_.begin(), state_mapped_.end(), false);
  if (state == state_mapped_.end()) return {};
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("the state of recurrent layer {} has not been mapped in this step",
                          state - state_mapped_.begin()),
              "state_layer");
}

// A caller that names one layer accounts for all. Otherwise a step whose every Append had failed
// would pass for one that was written through its page tables.
Status OpenStep::NameLayer(int32_t layer) {
  layer_named_ = true;
  return CheckLayer(layout_, layer);
}

}  // namespace kvkeep
