// How a subcommand declares its arguments. CLI11 is slow to compile, so only main.cc includes it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

struct IntegerValue {
  int32_t* target;  // A first value outside the range means that it is worked out later.
  int32_t min;
  int32_t max;
};

struct NumberValue {
  double* target;  // As in IntegerValue.
  double min;
  double max;
};

struct ChoiceValue {
  std::string* target;
  std::span<const std::string_view> choices;
};

// A file name, which becomes "-" if the flag has no value.
struct OutputValue {
  std::string* target;
};

struct ByteSizeValue {
  std::optional<int64_t>* target;
};

struct DurationValue {
  std::chrono::milliseconds* target;  // 0 at first means that there is none.
};

// What a target holds at first is its default.
struct Argument {
  // `--flag`, `NAME` for a required positional, or `[NAME]` for an optional one. A bool also gets
  // `--no-flag`. A flag for a vector may be repeated; commas part numbers, and spaces strings.
  std::string name;
  std::variant<std::string*, bool*, IntegerValue, NumberValue, ChoiceValue, OutputValue,
               ByteSizeValue, DurationValue, std::vector<std::string>*, std::vector<double>*>
      value;
  std::string help;
  std::string variable;  // Of the environment, for a secret that `ps` should not show.
};

struct Command {
  std::string name;
  std::string help;
  std::vector<Argument> arguments;
  std::function<Status()> run;  // Owns the arguments' targets.
  std::vector<std::string> aliases;
};

inline std::vector<Argument> Concatenate(std::initializer_list<std::vector<Argument>> groups) {
  std::vector<Argument> all;
  for (const auto& group : groups) all.insert(all.end(), group.begin(), group.end());
  return all;
}

// For flags that parse, but ask for what cannot be done.
inline tl::unexpected<Error> UsageError(std::string message) {
  return Fail(ErrorCode::kInvalidArgument, std::move(message));
}

inline constexpr const char* kModelHelp =
    "A GGUF file, a Hugging Face GGUF repository (owner/name:Q4_K_M), or a safetensors checkpoint "
    "(owner/name or a folder; Q8_0 unless a suffix such as :F16 says otherwise)";

Command ServeCommand();
Command PullCommand();
Command ListCommand();
Command RemoveCommand();
Command PlanCommand();
Command LintCommand();
Command BenchCommand();
Command GateCommand();
Command StoreCommand();
Command QualityCommand();
Command ReplayCommand();

}  // namespace kvkeep
