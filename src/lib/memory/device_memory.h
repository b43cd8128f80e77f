// The memory behind blocks, where the host cannot read or write it. Needs only the standard
// library.
//
// Calls take effect in the order in which they are made, though perhaps after they return. They
// come one at a time, apart from Write. After a fault of the device, every Read and Write fails.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace kvkeep {

class DeviceMemory {
 public:
  struct Slot {
    int32_t size_class = 0;
    int32_t index = 0;

    auto operator<=>(const Slot&) const = default;
  };

  // Gets each slot's bytes in turn. Returns whether to go on.
  using Reader = std::function<bool(std::span<const std::byte>)>;
  // Fills in a slot's bytes. Returns whether they are to be kept.
  using Writer = std::function<bool(std::span<std::byte>)>;

  virtual ~DeviceMemory() = default;

  // Puts memory, all zeros, behind a slot. The caller keeps such slots within the budget.
  virtual void Commit(Slot slot) = 0;
  // Takes the memory from a slot that is all zeros.
  virtual void Discard(Slot slot) = 0;

  // The device's address. Commit and Discard may move other slots.
  virtual std::span<std::byte> At(Slot slot) = 0;

  virtual void Copy(Slot from, Slot to) = 0;
  virtual void Clear(Slot slot) = 0;

  // False on a fault.
  virtual bool Read(std::span<const Slot> slots, const Reader& reader) = 0;
  // From any thread. False on a fault, or if `writer` is.
  virtual bool Write(Slot slot, const Writer& writer) = 0;

  // Starts all that has been put off.
  virtual void Flush() = 0;
  // Finishes it too, and zeroes what Read and Write have left in the host's memory.
  virtual void Wipe() = 0;
};

}  // namespace kvkeep
