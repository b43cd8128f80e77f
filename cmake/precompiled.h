// Other people's headers, which most sources include and which take longer to read than the sources
// do. The lint reads the sources without them, and so shows a missing #include.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <random>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <tl/expected.hpp>
#include <unordered_map>
#include <unordered_set>
#include <variant>
#include <vector>

// precompiled.cc compiles its members once, for every source.
extern template class nlohmann::basic_json<nlohmann::ordered_map>;

// Never called. It makes the compiler instantiate here what most sources would instantiate again.
inline void InstantiateCommonTemplates(nlohmann::ordered_json& json, std::string& text,
                                       std::string_view view, const char* literal) {
  json = {{"", text}, {"", view}, {"", literal}, {"", 1},       {"", int64_t{1}}, {"", size_t{1}},
          {"", 1.0},  {"", 1.0F}, {"", true},    {"", nullptr}, {"", json}};
  json["key"] = json[view].get<std::string>();
  json[text] = json.at("key").get<int64_t>() + json.find(view)->get<double>();
  for (const auto& [key, value] : json.items()) json.push_back(value.contains(key));
  text = fmt::format("{}{}{}{}{}{}{}", text, view, literal, 1, int64_t{1}, size_t{1}, 1.0);
  std::vector<std::string>{text}.push_back(std::filesystem::path(text) / view);
  std::vector<int32_t> tokens(1);
  tokens.insert(tokens.end(), tokens.begin(), tokens.end());
}
