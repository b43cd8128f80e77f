#include "lib/store/disk/data_files.h"

#include <algorithm>

namespace kvkeep::disk {
namespace {

struct Run {
  int64_t offset_bytes() const { return extent.first_page() * kPageBytes; }

  Extent extent;
  std::vector<iovec> parts;
};

std::vector<Run> MergeIntoRuns(std::span<const Payload> payloads) {
  std::vector<std::pair<Extent, std::byte*>> pieces;
  for (auto [extents, memory] : payloads) {
    for (const Extent& extent : extents) {
      pieces.emplace_back(extent, memory);
      memory += extent.pages * kPageBytes;
    }
  }
  std::ranges::sort(pieces, {}, [](const auto& piece) { return piece.first.address; });
  std::vector<Run> runs;
  for (const auto& [extent, memory] : pieces) {
    if (runs.empty() || runs.back().extent.end() != extent.address) {
      runs.push_back({{extent.address, 0}, {}});
    }
    runs.back().extent.pages += extent.pages;
    runs.back().parts.push_back({memory, static_cast<size_t>(extent.pages * kPageBytes)});
  }
  return runs;
}

bool ReadAll(const Folder& folder, std::span<const Payload> payloads) {
  for (Run& run : MergeIntoRuns(payloads)) {
    if (!folder.file(run.extent.file()).Read(run.offset_bytes(), run.parts)) return false;
  }
  return true;
}

}  // namespace

std::vector<bool> ReadPayloads(const Folder& folder, std::span<const Payload> payloads) {
  std::vector<bool> read(payloads.size(), true);
  if (ReadAll(folder, payloads)) return read;
  for (size_t i = 0; i < payloads.size(); ++i) read[i] = ReadAll(folder, payloads.subspan(i, 1));
  return read;
}

Status WritePayloads(Folder& folder, std::span<const Payload> payloads) {
  for (Run& run : MergeIntoRuns(payloads)) {
    const int file = run.extent.file();
    if (Status created = folder.Create(file); !created) return created;
    if (Status written = folder.file(file).Write(run.offset_bytes(), run.parts); !written) {
      return written;
    }
  }
  return {};
}

Status DestroyExtents(Folder& folder, std::vector<Extent> extents) {
  std::ranges::sort(extents, {}, &Extent::address);
  for (size_t i = 0; i < extents.size();) {
    Extent run = extents[i];
    for (++i; i < extents.size() && extents[i].address == run.end(); ++i) {
      run.pages += extents[i].pages;
    }
    Status destroyed =
        folder.file(run.file()).Destroy(run.first_page() * kPageBytes, run.pages * kPageBytes);
    if (!destroyed) return destroyed;
  }
  return {};
}

}  // namespace kvkeep::disk
