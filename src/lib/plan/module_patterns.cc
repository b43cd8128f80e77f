#include "lib/plan/module_patterns.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "lib/base/strings.h"
#include "lib/plan/name_regex.h"

namespace kvkeep::plan {
namespace {

// Hashing a name, or preparing it for patterns, takes about as long as this many steps of a match.
constexpr int64_t kStepsPerName = 100;

// One model's layers are under other roots in its checkpoint, in transformers and in vLLM.
std::string_view WithoutRoot(std::string_view name) {
  constexpr auto kRoots = std::to_array<std::string_view>(
      {"model", "language_model", "backbone", "thinker", "llm", "text_model"});
  while (!name.empty()) {
    const std::string_view part = name.substr(0, name.find('.'));
    if (std::ranges::count(kRoots, part) == 0) break;
    name.remove_prefix(std::min(part.size() + 1, name.size()));
  }
  return name;
}

// It matches up to the end of a part of the name.
std::string RegexOfGlob(std::string_view glob) {
  std::string regex;
  for (const char letter : glob) {
    if (letter == '.') regex += '\\';
    if (letter == '*') regex += '.';
    regex += letter == '?' ? '.' : letter;
  }
  return regex + R"((\.|$))";
}

bool NamesAnExpert(std::string_view pattern) {
  constexpr std::string_view kWord = "experts";
  const size_t word = pattern.find(kWord);
  if (word == std::string_view::npos) return false;
  const size_t next = pattern.find_first_not_of(R"(\.(?:)", word + kWord.size());
  return next != std::string_view::npos &&
         std::isdigit(static_cast<unsigned char>(pattern[next])) != 0;
}

}  // namespace

void ModulePatterns::Add(std::string_view pattern, Reach reach) {
  const size_t entry = entries_.size();
  entries_.push_back({std::string(pattern)});
  pattern = Trim(pattern);
  names_single_experts_ = names_single_experts_ || NamesAnExpert(pattern);
  const auto add_regex = [&](std::string_view text) {
    regexes_.push_back({entry, std::string(text), text.find("(?!") != std::string_view::npos});
  };
  const auto add_to = [&](Table& table, std::string_view path) {
    // An entry that repeats an earlier one has nothing of its own to name.
    entries_.back().is_used = pattern.empty() || !table.emplace(path, entry).second;
  };
  if (pattern.ends_with(".weight")) pattern.remove_suffix(std::string_view(".weight").size());
  const size_t wildcard = pattern.find_first_of("*?[");
  if (pattern.starts_with("re:")) {
    add_regex(pattern.substr(3));
  } else if (pattern.starts_with(".*") || pattern.find_first_of(R"(\(|^$+)") != pattern.npos) {
    // transformers reads every entry as one, which must end where a part of the name does.
    add_regex(fmt::format(R"((?:{})(\.|$))", pattern));
  } else if (wildcard == std::string_view::npos && !WithoutRoot(pattern).empty()) {
    add_to(reach == Reach::kSubtree ? subtrees_ : modules_, WithoutRoot(pattern));
  } else if (wildcard == pattern.size() - 1 && pattern.ends_with('*')) {
    const std::string_view prefix = WithoutRoot(pattern.substr(0, wildcard));
    prefix_lengths_.insert(prefix.size());
    add_to(prefixes_, prefix);
  } else if (reach == Reach::kSubtree) {
    add_regex(RegexOfGlob(pattern));
  }
}

Result<std::optional<size_t>> ModulePatterns::Find(const ModuleNames& module) {
  std::vector<size_t> found;
  for (const std::string& path : module.paths) {
    LookUp(path, found);
    for (const std::string_view& root : module.roots) {
      const bool is_likeliest = &path == module.paths.data() && &root == module.roots.data();
      const Status tried = TryRegexes(std::string(root) + path, is_likeliest, found);
      if (steps_left_ < 0) {
        return Fail(ErrorCode::kUnsupported, "Its lists of modules take too long to match.");
      }
      if (!tried) return Fail(tried.error());
    }
  }
  if (found.empty()) return std::nullopt;
  for (const size_t entry : found) entries_[entry].is_used = true;
  return std::ranges::min(found);
}

std::vector<std::string> ModulePatterns::Unused() const {
  std::vector<std::string> unused;
  for (const Entry& entry : entries_) {
    if (!entry.is_used) unused.push_back(entry.text);
  }
  return unused;
}

// Tries each run of whole parts of the path, and each of its prefixes that some pattern is as long
// as.
void ModulePatterns::LookUp(const std::string& path, std::vector<size_t>& found) {
  steps_left_ -= kStepsPerName;
  const auto look = [&](const Table& table, size_t start, size_t end) {
    if (table.empty()) return;
    const auto entry = table.find(path.substr(start, end - start));
    if (entry != table.end()) found.push_back(entry->second);
  };
  std::vector<size_t> starts = {0};
  for (size_t end = 0; end <= path.size(); ++end) {
    if (prefix_lengths_.contains(end)) look(prefixes_, 0, end);
    if (end < path.size() && path[end] != '.') continue;
    for (const size_t start : starts) look(subtrees_, start, end);
    // A layer's experts are one module where they are fused.
    if (end == path.size() || std::string_view(path).substr(0, end).ends_with(".experts")) {
      look(modules_, 0, end);
    }
    starts.push_back(end + 1);
  }
}

Status ModulePatterns::TryRegexes(const std::string& name, bool is_likeliest,
                                  std::vector<size_t>& found) {
  if (regexes_.empty()) return {};
  steps_left_ -= kStepsPerName + std::ssize(regexes_);
  NameMatcher matcher(name, steps_left_);
  for (const Regex& regex : regexes_) {
    if (regex.is_negative && !is_likeliest) continue;
    const std::optional<bool> matches = matcher.Matches(regex.text);
    if (!matches) {
      return Fail(ErrorCode::kUnsupported, fmt::format("The pattern {:?} cannot be read.",
                                                       entries_[regex.entry].text.substr(0, 100)));
    }
    if (*matches) found.push_back(regex.entry);
  }
  return {};
}

}  // namespace kvkeep::plan
