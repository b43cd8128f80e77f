// Finds one layer's constants from what it computes on a few hundred tokens of ordinary text.
#pragma once

#include <cstdint>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/rope.h"
#include "lib/attention/kv_constants.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep::kernels {

using kvkeep::Rope;

class LayerCalibration {
 public:
  // The channels of `rope` lie within a key.
  LayerCalibration(const LayerShape& shape, const Rope& rope);

  // Each takes `tokens` rows of one sequence from `first_position` on, as attention sees them.
  void AddKeys(HeadsView<const float> keys, int32_t first_position, int32_t tokens);
  void AddValues(HeadsView<const float> values, int32_t first_position, int32_t tokens);
  void AddQueries(HeadsView<const float> queries, int32_t heads, int32_t first_position,
                  int32_t tokens);

  // With no samples, the means are 0 and the scales 1.
  LayerConstants Finish() const;

 private:
  struct Moments {
    double count = 0;
    double sum = 0;
    double squares = 0;

    void Add(double x);
    double Mean() const { return count > 0 ? sum / count : 0; }
    double Power() const { return count > 0 ? squares / count : 1; }
  };

  void FinishKeys(int32_t kv_head, LayerConstants& constants) const;
  void FinishValues(int32_t kv_head, LayerConstants& constants) const;

  LayerShape shape_;
  std::vector<int32_t> pairs_;
  std::vector<float> frequencies_;
  // [KV head][dimension]
  std::vector<Moments> keys_;  // Turned back to position 0.
  std::vector<Moments> values_;
  std::vector<Moments> queries_;
};

}  // namespace kvkeep::kernels
