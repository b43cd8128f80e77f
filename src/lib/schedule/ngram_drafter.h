// Guesses how one reply goes on, from where its latest tokens came before in its own prompt and
// reply. It sees no other text. Not thread-safe.
//
// It makes a guess for every token, whether or not a step verifies it, and so knows how often its
// guesses are right without a row being spent on finding out.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep {

class NgramDrafter {
 public:
  // `tokens` begin with those of the last call, and will never be more than `max_tokens`. It takes
  // a bounded time for the call and for each new token: a long prompt is indexed over several.
  void Read(std::span<const Token> tokens, int32_t max_tokens);

  // How likely the guess is to be right that follows `right` right ones. 0 if there is none.
  double Chance(int32_t right) const;

  // The next `count` guesses after `tokens`, which were read and have one. Valid until the next
  // call.
  std::span<const Token> Draft(std::span<const Token> tokens, int32_t count);

 private:
  // Where the latest `tokens` tokens also came before.
  struct Match {
    int32_t next = 0;  // The position that followed them there. Its token is the guess.
    int32_t tokens = 0;
  };

  // Of guesses, in which the recent ones count most.
  struct Record {
    float right = 0;
    float made = 0;
  };

  int32_t& Slot(std::span<const Token> before, int32_t order);
  void Follow(std::span<const Token> tokens);
  void Search(std::span<const Token> tokens);

  // [hash of an n-gram] The latest position that followed it, or 0. N-grams may collide.
  std::vector<int32_t> index_;
  int32_t unindexed_ = 0;  // The prompt is indexed from its end, and these are left.
  int32_t read_ = 0;
  Match match_;
  std::array<Record, 8> records_;  // [class of a match's length]
  std::vector<Token> draft_;
};

}  // namespace kvkeep
