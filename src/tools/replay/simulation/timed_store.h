// Stands in for a disk or a Valkey: it keeps the most recently used blocks in memory, and a read
// takes its time on a replica's clock. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>

#include "lib/store/block_store.h"
#include "tools/replay/simulation/timed_io.h"

namespace kvkeep::sim {

// What is stored. Several replicas may open one.
struct Shelf;

std::shared_ptr<Shelf> MakeShelf(int64_t capacity_bytes);

// The store must not outlive `io`.
std::unique_ptr<BlockStore> OpenTimedStore(std::shared_ptr<Shelf> shelf, TimedIo& io,
                                           int64_t read_bytes_per_second);

}  // namespace kvkeep::sim
