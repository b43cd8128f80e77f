// One attempt to bring a prefix from the tiers into the pool. It holds every block of that
// prefix until it is destroyed, and no I/O touches them after that. For the manager's owner.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "lib/manager/tiers.h"
#include "lib/store/load.h"

namespace kvkeep {

// A block that a prefix needs, and where it is.
struct NeededBlock {
  BlockKey key{};
  int32_t size_class = 0;
  int64_t bytes = 0;
  int32_t index = 0;  // In its block table.
  BlockSource source;
  // Those just before it that the prefix does not need. Their tokens count as coming with it.
  int32_t skipped_blocks = 0;
  bool is_checkpoint = false;
};

// A load shorter than this is always worth making, and says nothing of a tier's pace.
inline Seconds NegligibleWait(const Tiers& tiers) { return tiers.timeout() / 5.0; }

class Restore {
 public:
  // `blocks` are in order of position, and fit the pool. Those from RAM are in place on return.
  // `saves` is the compute that having all of them spares.
  Restore(BlockPool& pool, Pages& pages, Tiers& tiers, std::shared_ptr<const Owner> owner,
          const std::vector<NeededBlock>& blocks, Seconds saves);
  Restore(const Restore&) = delete;
  Restore& operator=(const Restore&) = delete;
  ~Restore();

  int64_t held_bytes() const { return held_bytes_; }
  bool ended() const;

  Seconds Elapsed(Instant now) const;
  // The time taken so far, less the compute that the blocks which have arrived in order will spare.
  Seconds Cost(Instant now) const;

  // Blocks that have not arrived may still have the bytes of those evicted for them. Zeroes them.
  void ClearUnfilled();

  // Stops I/O and publishes what has arrived. Calls `settled` for each block that was not in the
  // pool.
  void Finish(Instant now, const std::function<void(const NeededBlock&, bool arrived)>& settled);

 private:
  struct Transfer {
    SlowTier* tier;
    std::shared_ptr<Load> load;
  };

  struct Slot {
    NeededBlock block;
    BlockLease lease;
    bool from_ram = false;  // And its checksum held.
    const Load* load = nullptr;
    size_t load_index = 0;

    bool arrived() const;
  };

  void AllocateAndTakeFromRam();
  void StartTransfer(SlowTier& tier);

  BlockPool& pool_;
  Pages& pages_;
  Tiers& tiers_;
  const std::shared_ptr<const Owner> owner_;
  const Seconds saves_;
  std::vector<Slot> slots_;
  std::vector<Transfer> transfers_;
  int64_t held_bytes_ = 0;
};

}  // namespace kvkeep
