// Where a task of attention finds its tiles, and how it fetches them early. Private to this folder.
#pragma once

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/attention/attention_plan.h"
#include "lib/attention/page_tile.h"

namespace kvkeep::kernels {

inline constexpr int64_t kSegmentTiles = kSegmentTokens / kTileTokens;

// What a task reads in one go: a range of one segment of one KV head.
struct Stretch {
  std::span<std::byte* const> pages;
  int32_t kv_head = 0;
  int32_t segment = 0;
  Range range = {};
};

// Finds a layer's tiles in pages, with the arithmetic done once.
class TileFinder {
 public:
  // Offsets count from the tile's start. If `layer.value_in_key`, the values' part is the keys'.
  struct Form {
    TilePart keys;
    TilePart values;
    int64_t offset_bytes;  // Of the layer in its block.
    int64_t bytes;
  };

  explicit TileFinder(const PagedLayer& layer)
      : layer_(layer), first_(FormOf(0)), later_(FormOf(layer.block_tokens)) {}

  const PagedLayer& layer() const { return layer_; }
  const Form& FormAt(int32_t position) const {
    return position < layer_.block_tokens ? first_ : later_;
  }

  // Null for a hole.
  const std::byte* Find(const Stretch& stretch, int64_t tile) const {
    const int32_t position = int64_t{stretch.segment} * kSegmentTokens + tile * kTileTokens;
    const std::byte* page = PageAt(layer_, stretch.pages, position);
    if (page == nullptr) return nullptr;
    const Form& form = FormAt(position);
    const uint32_t token =
        stretch.kv_head * layer_.block_tokens + (position & (layer_.block_tokens - 1));
    return page + form.offset_bytes + token / kTileTokens * form.bytes;
  }

 private:
  Form FormOf(int32_t position) const {
    Form form{.keys = PartOf(layer_, KvSide::kKeys, 0, position),
              .values = PartOf(layer_, KvSide::kValues, 0, position),
              .offset_bytes = form.keys.codes_offset};
    for (TilePart* part : {&form.keys, &form.values}) {
      part->codes_offset -= form.offset_bytes;
      part->scales_offset -= form.offset_bytes;
    }
    form.bytes =
        form.values.codes_offset + kTileTokens * CodeBytes(form.values.type, layer_.value_dim);
    if (layer_.value_in_key) form.values = form.keys;
    return form;
  }

  const PagedLayer& layer_;
  Form first_;
  Form later_;
};

// Memory serves scattered tiles faster when several are fetched side by side.
inline constexpr int64_t kFetchedTiles = 4;

// Bytes that a loop fetches for later use, a little at a time.
struct Prefetches {
  std::array<const std::byte*, kFetchedTiles> tiles;
  int64_t offset;
  int64_t stride;  // 0 if there is nothing to fetch.

  // To the second-level cache, to which more fetches can be on their way.
  HWY_INLINE void Step() {
    if (stride == 0) return;
    HWY_UNROLL(4)
    for (const std::byte* tile : tiles) __builtin_prefetch(tile + offset, 0, 2);
    offset += stride;
  }

  // One tile's part of a step, for a loop that can outrun memory. Prefetches that find no room are
  // dropped, and each then costs a whole miss. So this also waits for one of a few steps ago, and
  // the tiles must be readable even if there is nothing to fetch.
  HWY_INLINE void StepPaced(int tile) {
    constexpr int64_t kLagBytes = 640;
    __builtin_prefetch(tiles[tile] + offset);
    if (tile + 1 < kFetchedTiles) return;
    const volatile std::byte* earlier = tiles[tile] + std::max<int64_t>(offset - kLagBytes, 0);
    [[maybe_unused]] const std::byte arrived = *earlier;
    offset += stride;
  }
};

// Tiles lie a block apart, where no hardware prefetcher follows. This queues those that a thread
// will read, and hands them out in slices, to loops that fetch them while they work on earlier
// ones. A slice is a part of each of kFetchedTiles, and as large as half a tile. No output depends
// on any of it.
class Lookahead {
 public:
  static constexpr int64_t kLeadTiles = 10;

  explicit Lookahead(const TileFinder& finder)
      : finder_(finder), part_bytes_(finder.FormAt(finder.layer().block_tokens).bytes / kSlices) {}

  // The thread reads `now`, and will probably go on to `next`.
  HWY_NOINLINE void Follow(const Stretch& now, const Stretch& next) {
    read_ = expected_start_;
    if (now.pages.data() != expected_.pages.data() || now.kv_head != expected_.kv_head ||
        now.segment != expected_.segment) {
      read_ = queued_;
      Queue(now);
    }
    slices_ = std::max(slices_, 2 * read_);
    CatchUp(kFetchedTiles);
    expected_ = next;
    expected_start_ = queued_;
    Queue(next);
  }

  // Fetches at once whatever is missing of the next `lead` tiles.
  HWY_INLINE void CatchUp(int64_t lead) {
    while (slices_ < 2 * std::min(read_ + lead, queued_)) {
      Prefetches ahead = Take(64, lead);
      for (int64_t i = 0; i < part_bytes_; i += 64) {
        HWY_UNROLL(4)
        for (int tile = 0; tile < kFetchedTiles; ++tile) ahead.StepPaced(tile);
      }
    }
  }

  void CountTileRead() { ++read_; }
  const std::byte* Upcoming() const { return queue_[read_ % queue_.size()]; }

  // For a loop of this many calls of Prefetches::Step.
  int64_t StrideFor(uint32_t steps) const {
    return (static_cast<uint32_t>(part_bytes_) + steps - 1) / steps;
  }

  // The next slice, unless it is more than `lead` tiles ahead.
  HWY_INLINE Prefetches Take(int64_t stride, int64_t lead = kLeadTiles) {
    Prefetches ahead;
    const uint64_t slice = slices_;
    std::copy_n(queue_.begin() + slice / kSlices * kFetchedTiles % queue_.size(), kFetchedTiles,
                ahead.tiles.begin());
    ahead.offset = slice % kSlices * part_bytes_;
    ahead.stride = slices_ < 2 * std::min(read_ + lead, queued_) ? stride : 0;
    slices_ += ahead.stride != 0 ? 1 : 0;
    return ahead;
  }

  // The same for Prefetches::StepPaced, a line at a time. `idle` is any readable address.
  HWY_INLINE Prefetches TakePaced(const std::byte* idle) {
    const Prefetches ahead = Take(64, kSegmentTiles);
    return ahead.stride != 0 ? ahead : Prefetches{{idle, idle, idle, idle}, 0, 0};
  }

 private:
  static constexpr int64_t kSlices = 2 * kFetchedTiles;  // Of each kFetchedTiles.

  // Repeats the last tile up to a multiple of kFetchedTiles.
  void Queue(const Stretch& stretch) {
    if (stretch.range.empty()) return;
    const std::byte* last = nullptr;
    for (int64_t tile = stretch.range.first_tile(); tile < stretch.range.end_tile(); ++tile) {
      const std::byte* start = finder_.Find(stretch, tile);
      if (start != nullptr) queue_[queued_++ % queue_.size()] = last = start;
    }
    while (queued_ % kFetchedTiles != 0) queue_[queued_++ % queue_.size()] = last;
  }

  const TileFinder& finder_;
  int64_t part_bytes_;
  std::array<const std::byte*, 2 * kSegmentTiles> queue_{};  // A ring.
  // These count from the thread's first tile on.
  int64_t queued_ = 0;
  int64_t read_ = 0;
  int64_t slices_ = 0;  // That are handed out.
  int64_t expected_start_ = 0;
  Stretch expected_;
};

}  // namespace kvkeep::kernels
