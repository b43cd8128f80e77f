// What `kvkeep quality` found, as a table and as JSON.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/layout.h"
#include "server/quality/compare.h"
#include "server/quality/loss.h"
#include "server/quality/retrieval.h"

namespace kvkeep::quality {

struct SettingResult {
  std::string name;
  Layout layout;
  Loss loss;
  std::optional<Retrieval> retrieval;
};

struct Results {
  std::string model;
  std::string text_file;  // Empty for the built-in text.
  Chunking chunking;
  int32_t retrieval_tokens = 0;         // 0 if retrieval was not measured.
  std::vector<SettingResult> settings;  // The first is 16-bit KV.
};

std::string RenderText(const Results& results);
std::string ToJson(const Results& results);

}  // namespace kvkeep::quality
