// Moves payloads between memory and the data files, with one call for each run of adjacent extents.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/disk/folder.h"
#include "lib/store/disk/record.h"

namespace kvkeep::disk {

struct Payload {
  std::span<const Extent> extents;
  std::byte* memory;  // Aligned to a page, and as long as the extents together.
};

// Returns, for each payload, whether all of it could be read.
std::vector<bool> ReadPayloads(const Folder& folder, std::span<const Payload> payloads);

Status WritePayloads(Folder& folder, std::span<const Payload> payloads);

Status DestroyExtents(Folder& folder, std::vector<Extent> extents);

}  // namespace kvkeep::disk
