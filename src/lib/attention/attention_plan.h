// How one call of attention is divided among threads, and how its scratch is laid out. Private to
// this folder. A plan allocates nothing, and each thread looks tasks up in a copy.
//
// Context is cut into segments at fixed absolute positions. Each query has a softmax of its own in
// each segment, a "partial", and partials merge in order. One thread may do all of that, or a
// sequence is split and many threads make its partials: the arithmetic is the same. Neighbours
// that decode after the same blocks count as one sequence, with as many queries as a task takes.
#pragma once

#include <hwy/base.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lib/attention/attention.h"
#include "lib/attention/page_tile.h"

namespace kvkeep::kernels {

using Half = hwy::float16_t;

inline constexpr int32_t kSegmentTokens = 256;
// The queries of one sequence and KV head are numbered [token][head of the group]. A task rounds
// each key and value once for all its queries, so it takes as many as leave enough tasks: a
// multiple of the first number, up to the second.
inline constexpr int32_t kFewestTaskQueries = 48;
inline constexpr int32_t kTaskQueries = 192;
// With no more than these, a task's time goes to reading and rounding.
inline constexpr int32_t kFewQueries = 6;
// A multiple of every instruction set's tile height.
inline constexpr int32_t kTileQueries = 12;

// Two 16-bit integers: elements i and i + 8 of a run of 16, the first in the low bits.
using Pair = int32_t;
inline constexpr int64_t kTilePairs = kTileTokens / 2;
inline constexpr int64_t kRowPairs = kSegmentTokens / 2;

// Rows lie a little apart, so that they do not compete for a cache's sets.
inline constexpr int64_t kScoreStride = kSegmentTokens + 16;
inline constexpr int64_t kRowStride = kRowPairs + 16;
inline constexpr int64_t kQueryPartPairs = kTaskQueries * kRowStride;
inline constexpr int64_t kValueTilePairs = (kRowPairs + 1) * 16;

// Positions [first, end), from a segment's start.
struct Range {
  int64_t first;
  int64_t end;

  bool operator==(const Range&) const = default;
  bool empty() const { return first >= end; }
  int64_t first_tile() const { return first / kTileTokens; }
  int64_t end_tile() const { return (end + kTileTokens - 1) / kTileTokens; }
  Range Within(Range other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  Range InTile(int64_t tile) const {
    return Within({tile * kTileTokens, (tile + 1) * kTileTokens});
  }
};

// A partial is `value_dim` weighted sums, padded to whole tiles, then their `Normalizer`. The sums
// of one segment are int32, and merged ones are floats.
struct Normalizer {
  float max;   // The highest score, as a power of 2. Weights are relative to it.
  float sum;   // Of the weights.
  float unit;  // What an integer of the sums is worth.
};
inline int64_t PaddedKeyDim(const PagedLayer& layer) { return (layer.key_dim + 15L) & -16; }
inline int64_t PaddedValueDim(const PagedLayer& layer) { return (layer.value_dim + 15L) & -16; }
inline int64_t PartialFloats(const PagedLayer& layer) { return PaddedValueDim(layer) + 16; }

struct ThreadScratch {
  Pair* queries;      // [part of 256 dimensions][kTaskQueries][kRowStride]
  float* mean_terms;  // [kTaskQueries][key_dim]
  float* scores;      // [kTileQueries][kScoreStride]
  Pair* weights;      // [kTileQueries][kRowStride]
  float* fresh;       // [kTileQueries] partials of the current segment.
  float* merged;      // [kTaskQueries] partials of all segments so far.
  Pair* keys;         // [tile of tokens][pair of dimensions][token]
  Pair* values;       // [tile of dimensions][pair of tokens][dimension], kValueTilePairs apart.
  Half* unpacked;     // One tile's keys or values, or one query.
  Half* padded;       // The same.
};

struct AttentionTask {
  // If there are several, each has one token, and queries are numbered [sequence][head].
  std::span<const PagedSequence> sequences;
  int32_t kv_head;
  int32_t first_query;
  int32_t queries;
  int32_t first_segment;
  int32_t segments;
  // Null unless the sequence is split. Else the partial of the first query and segment: further
  // queries follow it, and further segments are `segment_stride` floats apart.
  float* partials;
  int64_t segment_stride;
};

class AttentionPlan {
 public:
  AttentionPlan(const Attention& attention, std::span<std::byte> scratch, int32_t threads);

  ThreadScratch ScratchOf(int32_t thread) const;
  int64_t tasks() const { return end_.task; }
  Sharing sharing() const { return sharing_; }  // Of the tasks.
  int64_t merges() const { return end_.merge; }
  int64_t merge_runs() const;  // As many as are worth a thread's while.

  // Quickest in rising order. A merge is one query of a split sequence.
  AttentionTask Task(int64_t index);
  AttentionTask Merge(int64_t index);

 private:
  // A sequence, and how much comes before it.
  struct Cursor {
    size_t sequence = 0;
    int64_t task = 0;
    int64_t merge = 0;
    int64_t partial = 0;
  };

  struct Share {
    Cursor start;
    Cursor end;
    AttentionTask whole;  // All of KV head 0.
    int32_t parts;        // Runs of segments that it is split into.
    int32_t task_queries;
  };

  size_t CountSharers(size_t first) const;
  Share ShareAt(const Cursor& cursor) const;
  void Seek(Share& share, int64_t Cursor::* counter, int64_t index) const;
  void Narrow(AttentionTask& task, int32_t kv_head, int32_t first_query, int32_t queries) const;

  const Attention& attention_;
  float* scratch_;
  std::span<float> partials_;
  int64_t max_task_work_;
  Sharing sharing_ = Sharing::kNear;
  Share task_share_{};
  Share merge_share_{};
  Cursor end_;
};

}  // namespace kvkeep::kernels
