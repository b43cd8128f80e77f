// A decoder that takes the likeliest token, and records what the engine tells it.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/request.h"
#include "lib/base/check.h"

namespace kvkeep {

struct Reply {
  RequestId id{};
  std::vector<Token> tokens;
  std::optional<Outcome> outcome;
};

class GreedyDecoder final : public Decoder {
 public:
  explicit GreedyDecoder(std::shared_ptr<Reply> reply) : reply_(std::move(reply)) {}

  Choice Next(std::span<const float> logits) override {
    KVKEEP_CHECK(!reply_->outcome);
    reply_->tokens.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
    return {.token = reply_->tokens.back()};
  }

  void Finish(const Outcome& outcome) override {
    KVKEEP_CHECK(!reply_->outcome);
    reply_->outcome = outcome;
  }

 private:
  std::shared_ptr<Reply> reply_;
};

}  // namespace kvkeep
