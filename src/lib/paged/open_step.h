// A step from its beginning to its end: its views, its kernels, and which layers it has stored. Not
// thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "lib/base/instant.h"
#include "lib/manager/kv_manager.h"
#include "lib/paged/page_device.h"

namespace kvkeep {

class OpenStep {
 public:
  // The chunks' blocks are reserved.
  OpenStep(const Layout& layout, Location location, std::vector<GroupChunk> chunks, Instant now);

  // Before anything else.
  Status Prepare(const KvManager& manager, PageDevice& device, void* stream);

  std::span<const GroupChunk> chunks() const { return chunks_; }
  std::span<const StepSequence> sequences() const { return sequences_; }
  int32_t rows() const { return rows_; }
  Instant began_at() const { return began_at_; }
  std::shared_ptr<const void> memory() const { return kernels_->memory(); }

  // The caller may now write any layer without saying so.
  std::span<const StepSequence> TakePageTables() {
    page_tables_taken_ = true;
    return sequences_;
  }

  Status Append(int32_t layer, const InputTensor& keys, const InputTensor& values);
  Result<std::vector<LayerPages>> MapLayer(int32_t layer);
  Result<std::vector<LayerState>> MapState(int32_t state_layer);
  Status Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                AttendOptions options);

  // Fails unless every layer is stored. Otherwise it says, for each chunk, whether it may be
  // committed.
  Result<std::vector<Status>> Finish();

 private:
  Status NameLayer(int32_t layer);
  Status CheckAllStored() const;

  const Layout& layout_;
  const Location location_;
  const std::vector<GroupChunk> chunks_;
  const Instant began_at_;
  int32_t rows_ = 0;
  std::vector<bool> appended_;      // [layer] By Append, or by the caller's own kernel.
  std::vector<bool> state_mapped_;  // [state layer]
  bool page_tables_taken_ = false;
  bool layer_named_ = false;  // In any call, even one that failed.
  StepViews views_;
  std::span<const StepSequence> sequences_;
  std::unique_ptr<DeviceStep> kernels_;
};

}  // namespace kvkeep
