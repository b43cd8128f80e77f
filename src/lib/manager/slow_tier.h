// One tier whose blocks take I/O to reach: disk or remote.
#pragma once

#include <cstdint>

#include "kvkeep/tiers.h"
#include "lib/manager/write_behind.h"
#include "lib/store/backends.h"
#include "lib/store/tier_link.h"
#include "lib/store/tier_reader.h"
#include "lib/store/tier_writer.h"

namespace kvkeep {

struct SlowTier {
  SlowTier(StoreBackend& backend, const TierBackends& backends, const TierContext& context,
           const BlockPool& pool, const Pages& pages)
      : link(backend, context),
        reader(link, backends.make_queue(Lane::kReads), backends.read_batch_bytes),
        writer(link, backends.make_queue(Lane::kWrites)),
        write_behind(writer, pool, pages, backend.write_bytes_per_second),
        stats{.name = backend.name, .capacity_bytes = backend.capacity_bytes},
        block_header_bytes(backend.block_header_bytes) {}

  // A local tier says at once what it has. Another is asked once, before a request is queued.
  bool is_local() const { return link.reach() == Keyring::Reach::kLocal; }

  bool HasLocally(const Owner& owner, const BlockKey& key, Recency recency = Recency::kRenew) {
    return reader.Contains(owner, {&key, 1}, Deadline::max(), recency).front();
  }

  TierLink link;
  TierReader reader;
  TierWriter writer;

  // The rest is for the engine's thread.
  WriteBehind write_behind;
  TierStats stats;  // Only what is fixed, and the figures of loads.
  const int64_t block_header_bytes;
  // The pace of the last load that was slow enough to matter, and until when it is believed.
  double seconds_per_byte = 0;
  Instant pace_known_until;
};

}  // namespace kvkeep
