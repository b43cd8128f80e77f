// Learns how soon released blocks are used again, and from that what keeping one is worth.
//
// It is a survival model. For each class of blocks and band of ages it counts uses, and the time
// that blocks spent waiting there. The rate of use is a product of factors, one for each trait, so
// a class that is rarely seen borrows from those like it. With no data, older is worth less.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace kvkeep {

enum class RunKind : uint8_t {
  kBody,         // What a request added, and the conversation that it continued.
  kTail,         // Its last block, which the next turn often rewrites.
  kShared,       // A prefix that requests have branched from.
  kAbandoned,    // The end of a body, which the next turn did not take up.
  kSingleBlock,  // A block released by itself, as a sliding window does.
  kExpected,     // The same, where a later prompt is expected to need it.
  // A checkpoint that has not been used yet, in the order of CheckpointKind.
  kSparseCheckpoint,
  kResumeCheckpoint,
  kPromptCheckpoint,
  kReplyCheckpoint,
  kPartedCheckpoint,
};

struct RunTraits {
  RunKind kind = RunKind::kBody;
  int64_t turns = 0;       // Earlier uses.
  int64_t gap = 0;         // The age at the last of them.
  int64_t new_blocks = 0;  // Those that the request added.
  float saving = 1;        // The compute that a use saves, for each byte, in any one unit.
};

class ReuseModel {
 public:
  using Class = uint32_t;  // Dense from zero. There are at most some thousands.

  ReuseModel();

  Class ClassOf(const RunTraits& traits);

  // A weight of 1 is one independent observation.
  void ObserveWait(Class of, int64_t from_age, int64_t to_age, float weight);
  void ObserveUse(Class of, int64_t age, float weight);

  // Brings Worth up to date, and then multiplies the weight of all observations by `decay`.
  void Fit(float decay);

  // Expected uses for each unit of time in the cache, if the block is kept for the best length of
  // time from now: its Gittins index.
  float Worth(Class of, int64_t age) const;

  static constexpr int kBands = 72;  // Two to each doubling of age.

 private:
  enum Factor { kAge, kTurns, kSize, kGap, kAgeByKind, kAgeOverGap, kFactors };

  using ByBand = std::array<float, kBands>;

  struct Table {
    // The class's level of each factor: in the first band, for those that vary with age.
    std::array<int32_t, kFactors> levels{};
    ByBand uses{};
    ByBand waits{};  // In widths of the band.
    ByBand worth{};
  };

  // How far a level moves from one band to the next.
  static constexpr int StepOf(int factor) { return factor == kAge || factor >= kAgeByKind ? 1 : 0; }

  ByBand Rates(const Table& table) const;
  void FitFactor(int factor);
  void SetWorth(Table& table) const;

  std::vector<Class> class_of_code_;
  std::vector<Table> tables_;                         // [class]
  std::array<std::vector<float>, kFactors> factors_;  // [factor][level]
};

}  // namespace kvkeep
