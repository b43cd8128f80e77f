// How the scans lay out a state and share it among threads. Compiled once for each instruction set.
//
// A head's channels are cut into panels of 16, the last of which may be narrower. A panel lies
// [depth][channel], so each channel owns a vector lane, and no sum crosses lanes.
#if defined(KVKEEP_KERNELS_STATE_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_STATE_PANEL_INL_H
#undef KVKEEP_KERNELS_STATE_PANEL_INL_H
#else
#define KVKEEP_KERNELS_STATE_PANEL_INL_H
#endif

#include <algorithm>
#include <span>

#include "server/matmul/lanes-inl.h"
#include "server/scan/scan.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// A task takes this many channels through a chunk of tokens at a time, so that the inputs that its
// panels share are still in the cache.
inline constexpr int64_t kStripChannels = 4 * int64_t{kTileWidth};
inline constexpr int64_t kChunkTokens = 16;

// Up to a vector of neighbouring floats. Lanes past `count` read as zero.
HWY_INLINE Floats LoadUpTo(const float* from, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(kFloats, from);
  return hn::LoadN(kFloats, from, count);
}

HWY_INLINE void StoreUpTo(Floats values, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(values, kFloats, to);
  hn::StoreN(values, kFloats, to, count);
}

struct StateShape {
  int64_t heads;
  int64_t channels;  // Of a head.
  int64_t depth;
};

struct StatePanel {
  int64_t first_channel;  // In its head.
  int64_t width;
  const float* before;
  float* after;
};

// Some channels of one head of one sequence, and up to kChunkTokens of its rows.
struct StateChunk {
  template <typename Body>
  HWY_INLINE void ForEachPanel(const Body& body) const {
    for (int64_t done = 0; done < channels; done += kTileWidth) {
      body(StatePanel{first_channel + done, std::min<int64_t>(kTileWidth, channels - done),
                      before + done * depth, after + done * depth});
    }
  }

  int64_t head;
  int64_t first_channel;
  int64_t channels;
  int64_t depth;
  int64_t first_row;
  int64_t tokens;
  const float* before;
  float* after;
};

// Calls `advance(chunk)` for all of the step, each channel's chunks in order.
template <typename Advance>
void ForEachStateChunk(std::span<const ScanSequence> sequences, StateShape shape, Team& team,
                       const Advance& advance) {
  const int64_t strips = (shape.channels + kStripChannels - 1) / kStripChannels;
  const auto run = [&](int64_t task) HWY_ATTR {
    const ScanSequence& sequence = sequences[task / strips / shape.heads];
    StateChunk chunk{};
    chunk.head = task / strips % shape.heads;
    chunk.first_channel = task % strips * kStripChannels;
    chunk.channels = std::min(kStripChannels, shape.channels - chunk.first_channel);
    chunk.depth = shape.depth;
    const int64_t offset = (chunk.head * shape.channels + chunk.first_channel) * shape.depth;
    chunk.after = sequence.after + offset;
    chunk.before = sequence.before != nullptr ? sequence.before + offset : chunk.after;
    if (sequence.before == nullptr) std::fill_n(chunk.after, chunk.channels * shape.depth, 0.0F);
    for (int64_t done = 0; done < sequence.tokens; done += kChunkTokens) {
      chunk.first_row = sequence.first_row + done;
      chunk.tokens = std::min(kChunkTokens, sequence.tokens - done);
      advance(chunk);
      chunk.before = chunk.after;
    }
  };
  const int64_t tasks = std::ssize(sequences) * shape.heads * strips;
  const bool alike = std::ranges::all_of(
      sequences, [&](const ScanSequence& other) { return other.tokens == sequences[0].tokens; });
  // Near tasks are neighbours in memory, so each prefetches the start of the next.
  if (alike) return team.ForEachNear(tasks, run);
  team.ForEach(tasks, run);
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
