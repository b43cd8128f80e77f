// A PromptScorer for a FakeExecutor. A token's score is the token that the model predicted in its
// place, and then the token itself.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/request.h"
#include "support/fake_executor.h"

namespace kvkeep {

struct CheckedScorer final : PromptScorer {
  // What a cold run gives.
  static std::vector<float> Expected(const FakeExecutor& model, const std::vector<Token>& prompt,
                                     const ContextBound& bound = {}) {
    std::vector<float> expected;
    for (auto token = prompt.begin() + 1; token != prompt.end(); ++token) {
      expected.push_back(static_cast<float>(model.Expected({prompt.begin(), token}, 1, bound)[0]));
      expected.push_back(static_cast<float>(*token));
    }
    return expected;
  }

  std::string id() const override { return name; }
  int32_t width() const override { return 2; }

  void Score(std::span<const float> logits, Token token, std::span<float> score) override {
    ++rows;
    score[0] = static_cast<float>(std::find(logits.begin(), logits.end(), 1.0F) - logits.begin());
    score[1] = static_cast<float>(token);
  }

  void Scored(std::vector<float> all) override { scores = std::move(all); }

  std::string name;
  int32_t rows = 0;  // That it has seen.
  std::optional<std::vector<float>> scores;
};

}  // namespace kvkeep
