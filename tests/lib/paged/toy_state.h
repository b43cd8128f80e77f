// Recurrent layers for the toy model, or alone. A state is a hash of the tokens so far, in every
// word, so a wrong or torn one shows.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "lib/paged/toy_model.h"

namespace kvkeep::toy {

inline constexpr int32_t kStateLayers = 3;
inline constexpr int64_t kStateBytes = 5 * kBlockAlignmentBytes;  // In two groups.

inline Layout MakeStateLayout(bool with_attention) {
  const Layout dense = MakeLayout();
  std::vector<LayerShape> shapes;
  if (with_attention) shapes = {dense.layers()[0].shape, dense.layers()[1].shape};
  return Layout::Create(shapes, 16, {24, 5000, 9000}, 3 * kBlockAlignmentBytes).value();
}

inline uint64_t HashOn(uint64_t hash, std::span<const Token> tokens) {
  for (const Token token : tokens) hash = (hash ^ token) * 0x100000001B3 + 1;
  return hash;
}

// One layer over `tokens`, in the host's memory. Returns the new hash.
inline uint64_t Scan(int32_t layer, std::span<const Token> tokens, const LayerState& state) {
  std::vector<uint64_t> words(state.after.size() / sizeof(uint64_t), layer);
  if (!state.before.empty()) std::memcpy(words.data(), state.before.data(), state.after.size());
  EXPECT_EQ(std::ranges::count(words, words[0]), words.size());
  std::ranges::fill(words, HashOn(words[0], tokens));
  std::memcpy(state.after.data(), words.data(), state.after.size());
  return words[0];
}

// [state layer] After all of `tokens`, with no cache.
inline std::vector<uint64_t> ColdStates(std::span<const Token> tokens) {
  return {HashOn(0, tokens), HashOn(1, tokens), HashOn(2, tokens)};
}

}  // namespace kvkeep::toy
