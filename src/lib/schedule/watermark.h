// Says whether background work may start, from the share of KV memory that is held. It closes at
// the watermark and opens again a tenth below it, so that it does not flap.
#pragma once

namespace kvkeep {

class Watermark {
 public:
  explicit Watermark(double level) : level_(level) {}

  double level() const { return level_; }
  bool is_open() const { return open_; }

  void Observe(double held_share) { open_ = held_share < (open_ ? level_ : 0.9 * level_); }

 private:
  double level_;
  bool open_ = true;
};

}  // namespace kvkeep
