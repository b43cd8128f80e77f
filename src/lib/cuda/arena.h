// The page arena in a GPU's memory. memory/device_memory.h says what each call does.
//
// It has three streams. On its own, copies and clears are gathered and run as one launch. Swaps go
// through pinned buffers, on a stream for each direction, beside the kernels of steps that are
// open. A user's stream is tied to these by events, through a Loan.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_set>
#include <vector>

#include "lib/cuda/kernels.h"
#include "lib/cuda/runtime.h"
#include "lib/cuda/slot_map.h"
#include "lib/memory/device_memory.h"

namespace kvkeep::cuda {

class Arena final : public DeviceMemory {
 public:
  // Lets kernels on a user's stream use some pages, and follows those if they move.
  class Loan {
   public:
    // `pages` are what At has just given, or null.
    Loan(Arena& arena, cudaStream_t stream, std::vector<std::byte*> pages);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    // Calls `launch` while nothing can move, with the stream behind all that the arena has done.
    // It gets the pages the first time and whenever they have changed, and otherwise none.
    cudaError_t Use(const std::function<cudaError_t(std::span<std::byte* const>)>& launch);

    // Puts whatever the arena does next behind all that the stream has been given.
    cudaError_t Settle();

   private:
    friend class Arena;

    void SettleLocked();

    Arena& arena_;
    cudaStream_t stream_;
    std::vector<std::byte*> pages_;
    bool changed_ = true;
    bool used_ = false;  // Since it was last settled.
  };

  // Takes all of its memory at once. Null if there is too little, or the GPU has a fault.
  static std::unique_ptr<Arena> Create(Gpu& gpu, const std::vector<int64_t>& slot_bytes,
                                       int64_t budget_bytes);
  ~Arena() override;  // Needs a Gpu::Scope.

  Gpu& gpu() const { return gpu_; }

  void Commit(Slot slot) override;
  void Discard(Slot slot) override;
  std::span<std::byte> At(Slot slot) override;
  void Copy(Slot from, Slot to) override;
  void Clear(Slot slot) override;
  bool Read(std::span<const Slot> slots, const Reader& reader) override;
  bool Write(Slot slot, const Writer& writer) override;
  void Flush() override;
  void Wipe() override;

 private:
  Arena(Gpu& gpu, const std::vector<int64_t>& slot_bytes, int64_t budget_bytes);

  std::byte* Address(Slot slot) const { return memory_.get() + map_.offset(slot); }

  // These need the mutex.
  void Gather(const BlockCopy& copy);
  void Relocate(const std::vector<SlotMap::Move>& moves);
  void LaunchGathered();
  void AwaitSwapsIn();
  cudaError_t Order(cudaStream_t first, cudaStream_t then);

  Gpu& gpu_;
  std::mutex mutex_;
  SlotMap map_;
  const DeviceBytes memory_;  // What no slot has is zeros.
  PinnedBuffers in_buffers_;
  PinnedBuffers out_buffers_;
  const OwnedStream stream_;
  const OwnedStream in_stream_;
  const OwnedStream out_stream_;
  const Event order_;
  const Event launched_;      // On `stream_`, after the last copy or clear.
  bool swapping_in_ = false;  // `stream_` has yet to wait for a swap.
  std::vector<BlockCopy> gathered_;
  std::unordered_set<const std::byte*> gathered_sources_;
  std::unordered_set<const std::byte*> gathered_targets_;
  std::vector<Loan*> loans_;
};

}  // namespace kvkeep::cuda
