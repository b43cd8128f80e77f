// What a setting is measured on.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kvkeep/token.h"

namespace kvkeep::quality {

// Short passages of many kinds, about 4,800 tokens in all. Nothing is calibrated on it.
std::string_view BuiltinText();

struct Text {
  std::vector<Token> tokens;
  bool begins_with_bos = false;

  // The `index`th run of `length` tokens. As in llama-perplexity, BOS replaces its first.
  std::vector<Token> Chunk(int32_t index, int32_t length) const {
    const auto run = std::span(tokens).subspan(static_cast<size_t>(index) * length, length);
    std::vector<Token> chunk(run.begin(), run.end());
    if (begins_with_bos) chunk.front() = tokens.front();
    return chunk;
  }
};

}  // namespace kvkeep::quality
