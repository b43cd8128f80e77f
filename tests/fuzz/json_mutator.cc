// Mutates JSON, or one of its lines, as a tree. Changing bytes seldom leaves a text that parses, so
// libFuzzer by itself would hardly reach the code that reads the values.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/json/json.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace kvkeep {
namespace {

std::vector<std::string> words = {""};  // Those of the dictionary.

void ListValues(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& member : value) ListValues(member, values);
}

std::string MutateBytes(std::string text) {
  const size_t size = text.size();
  text.resize(size + 16);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

Json NewValue(const std::vector<Json*>& values, std::minstd_rand& random) {
  static const Json kEdges = Json::parse(R"([null, true, false, [], {}, "", -1, -0.0, 0.5, 1e-320,
      1e308, -9223372036854775808, 18446744073709551615])");
  switch (random() % 5) {
    case 0:
      return kEdges[random() % kEdges.size()];
    case 1:
      return random() % 40;
    case 2:  // A power of two, or a neighbour of one.
      return (uint64_t{1} << random() % 64) + random() % 3 - 1;
    case 3:
      return words[random() % words.size()];
    default:
      return *values[random() % values.size()];
  }
}

void MutateTree(Json& root, std::minstd_rand& random) {
  std::vector<Json*> values;
  ListValues(root, values);
  Json other = NewValue(values, random);
  // Most readers look only at the root's members.
  Json& value = random() % 4 == 0 ? root : *values[random() % values.size()];
  const uint32_t choice = random() % 4;
  if (value.is_structured() && !value.empty() && choice == 0) {
    value.erase(std::next(value.begin(), static_cast<int64_t>(random() % value.size())));
  } else if (value.is_object() && (choice > 1 || &value == &root)) {
    value[words[random() % words.size()]] = std::move(other);
  } else if (value.is_array() && choice > 1) {
    value.push_back(std::move(other));
  } else if (value.is_string() && choice > 1) {
    value = MutateBytes(value.get<std::string>());
  } else {
    value = std::move(other);
  }
}

// Empty if the line that it picks is not JSON.
std::string MutateLine(std::string text, std::minstd_rand& random) {
  const size_t start = text.rfind('\n', random() % (text.size() + 1)) + 1;
  const std::string line = text.substr(start, text.find('\n', start) - start);
  Result<Json> document = ParseJson(line);
  if (!document) return "";
  MutateTree(*document, random);
  const std::string kept = random() % 16 == 0 ? line + '\n' : "";
  return text.replace(start, line.size(), kept + ToText(*document));
}

}  // namespace
}  // namespace kvkeep

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  constexpr std::string_view kFlag = "-dict=";
  for (const std::string_view argument : std::span(*argv, *argc)) {
    if (!argument.starts_with(kFlag)) continue;
    std::ifstream file(std::string(argument.substr(kFlag.size())));
    for (std::string word; file >> word;) kvkeep::words.push_back(word.substr(1, word.size() - 2));
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  // libFuzzer stacks up to five mutations, and one of bytes spoils all that follow it.
  const std::string text =
      random() % 10 == 0 ? "" : kvkeep::MutateLine({data, data + size}, random);
  if (text.empty() || text.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(text, data);
  return text.size();
}
