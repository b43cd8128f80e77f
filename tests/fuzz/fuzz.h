// What the fuzzers share. Each defines Fuzz, and states its properties with KVKEEP_CHECK. None may
// open a path, or connect to an address, that comes from its input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include "lib/base/check.h"

namespace kvkeep {

void Fuzz(std::string_view input);

// Choices follow from the input, so that its file alone repeats a finding.
inline std::minstd_rand RandomFor(std::string_view input) {
  return std::minstd_rand(std::hash<std::string_view>()(input));
}

// Cuts it into pieces of 1 to 8 bytes.
inline std::vector<std::string_view> Pieces(std::string_view input) {
  std::minstd_rand random = RandomFor(input);
  std::vector<std::string_view> pieces;
  for (; !input.empty(); input.remove_prefix(pieces.back().size())) {
    pieces.push_back(input.substr(0, 1 + random() % 8));
  }
  return pieces;
}

inline void WriteFile(const std::filesystem::path& path, std::string_view content) {
  KVKEEP_CHECK((std::ofstream(path, std::ios::binary) << content).flush().good());
}

}  // namespace kvkeep

// NOLINTNEXTLINE(misc-definitions-in-headers): a fuzzer is one source.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvkeep::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
