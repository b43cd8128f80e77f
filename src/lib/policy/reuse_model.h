// Learns how soon blocks are asked for again, and from that what keeping one is worth.
//
// It is a survival model: a Poisson regression of the rate of reuse, in bands of age, which is
// fitted online. Each weight has a variance, so it learns quickly from its first observations and
// then settles. With no data, older is worth less. Times are in microseconds.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/reply_ending.h"

namespace kvkeep {

enum class RunKind : uint8_t {
  kBody,       // What a prompt added, and the conversation that it continued.
  kTail,       // Its last block, which the next turn often rewrites.
  kReply,      // The blocks after the prompt.
  kShared,     // A prefix that requests have branched from.
  kAbandoned,  // The end of a body, which the next turn did not take up.
  // A checkpoint that has not been used yet, in the order of CheckpointKind.
  kSparseCheckpoint,
  kResumeCheckpoint,
  kPromptCheckpoint,
  kReplyCheckpoint,
  kPartedCheckpoint,
};

// All that the model knows of some blocks. A count of 0 is unknown.
struct RunTraits {
  RunKind kind = RunKind::kBody;
  ReplyEnding ending = ReplyEnding::kUnknown;
  bool branches = false;  // Its prompt parted from an earlier one before that one's last block.
  int32_t turns = 0;      // Earlier uses.
  int32_t added_blocks = 0;
  int32_t prompt_blocks = 0;
  int32_t reply_tokens = 0;
  float gap = 0;       // The age at the last use.
  float mean_gap = 0;  // Geometric, and mostly of the last few.
};

class ReuseModel {
 public:
  static constexpr int kFeatures = 12;

  // Traits, as the regression takes them.
  struct Features {
    std::array<float, kFeatures> values{};
    int16_t group = 0;
    int16_t gap_band = -1;  // Of the mean gap. Negative if there is none.
  };

  ReuseModel();

  // Also moves the means from which traits are measured, if they are `typical` of the traffic.
  Features Describe(const RunTraits& traits, bool typical);

  // A conversation has come back after this long.
  void ObserveGap(double gap);
  // The usual such gap, or 0 while too few have been seen to tell. Until then nothing is learned.
  double pace() const { return gaps_seen_ < kMinGaps ? 0 : pace_; }

  // Blocks have waited between these ages, and some were then asked for. A weight of 1 is one
  // independent observation.
  void Observe(const Features& features, double from_age, double to_age, float waiting, float used);

  // Expected uses for each unit of time in the cache, if the block is kept for the best length of
  // time from now: its Gittins index.
  float Worth(const Features& features, double age) const;

  // The chance of a use, less `rent` for each unit of time, if it is kept for as long as that pays.
  float Profit(const Features& features, double age, float rent) const;

  // What has been learned, as bytes, or none if that is little. It holds nothing of any one
  // request. Load changes nothing unless they are whole, and of this version.
  std::string Save() const;
  bool Load(std::string_view bytes);

 private:
  static constexpr int kMinGaps = 8;
  static constexpr int kBands = 88;  // Two to each doubling of age.
  static constexpr int kGroups = 2 * (static_cast<int>(RunKind::kPartedCheckpoint) + 1);
  static constexpr int kAgeTerms = 6;

  struct Weight {
    float mean = 0;
    float variance = 0;
  };
  // The parts of the log rate that a run's features give: `level + slope * lateness_[band]`.
  struct Line {
    float level = 0;
    float slope = 0;
  };

  void SetPace();
  int BandOf(double age) const;
  double BandBegin(int band) const;
  Line LineOf(const Features& features) const;
  static std::array<int, kAgeTerms> AgeTermsOf(const Features& features, int band);
  float Rate(const Features& features, Line line, int band) const;
  template <typename Visit>
  void ForEachHorizon(const Features& features, double age, int bands, const Visit& visit) const;

  std::vector<Weight> weights_;
  std::array<float, kFeatures> means_{};   // Of the traits' logarithms.
  std::array<float, kFeatures> counts_{};  // Behind each mean.
  float log_pace_ = 0;
  float gaps_seen_ = 0;

  // These follow from the pace. Ages before the first band count as in it.
  double pace_ = 1;
  int first_band_ = 0;
  std::array<float, kBands> log_prior_{};
  std::array<float, kBands> lateness_{};  // From -1 to 1, and 0 at the pace.
};

}  // namespace kvkeep
