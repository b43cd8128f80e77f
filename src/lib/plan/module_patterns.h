// The lists in which a quantisation config names modules. Exporters write a name in many ways:
//
//   model.layers.3.mlp.gate, self_attn   whole parts of a name, and so all that is below them
//   model.layers.3*, *.attn.*            a glob
//   re:.*lm_head                         a regular expression, from the name's start
//
// A name, or a glob whose only star is its last letter, is found by hashing, so that a list with an
// entry for every matrix takes linear time. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep::plan {

// What one module may be called: any of `roots`, and then any of `paths`. The likeliest come first.
struct ModuleNames {
  std::vector<std::string_view> roots;  // Such as "model.".
  std::vector<std::string> paths;       // Such as "layers.3.self_attn.q_proj".
};

class ModulePatterns {
 public:
  // Whether a plain name also stands for the modules below it. In compressed-tensors it does not.
  enum class Reach { kSubtree, kModule };

  // Patterns are numbered from 0, in the order that they are added.
  void Add(std::string_view pattern, Reach reach = Reach::kSubtree);

  // The first pattern that names the module. Fails on a pattern that cannot be read, or once all
  // calls together have taken too many steps.
  Result<std::optional<size_t>> Find(const ModuleNames& module);

  // If not, the first expert of a layer stands for all.
  bool names_single_experts() const { return names_single_experts_; }

  // Those that have named no module so far, as they were written.
  std::vector<std::string> Unused() const;

 private:
  static constexpr int64_t kMaxSteps = 200'000'000;

  using Table = std::unordered_map<std::string, size_t>;
  struct Entry {
    std::string text;
    bool is_used = false;
  };
  struct Regex {
    size_t entry = 0;
    std::string text;
    bool is_negative = false;  // It has a negative lookahead, which any wrong name would satisfy.
  };

  void LookUp(const std::string& path, std::vector<size_t>& found);
  Status TryRegexes(const std::string& name, bool is_likeliest, std::vector<size_t>& found);

  std::vector<Entry> entries_;
  // By path, with no root.
  Table modules_;
  Table subtrees_;
  Table prefixes_;
  std::set<size_t> prefix_lengths_;
  std::vector<Regex> regexes_;
  bool names_single_experts_ = false;
  int64_t steps_left_ = kMaxSteps;
};

}  // namespace kvkeep::plan
