#include <fmt/format.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <iostream>

#include "cli/command.h"
#include "lib/base/units.h"

namespace kvkeep {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

// Each Declare adds one kind of Argument to CLI11.
void Declare(CLI::App& app, const Argument& argument, std::string* target) {
  const std::string& name = argument.name;
  app.add_option(name.starts_with('[') ? name.substr(1, name.size() - 2) : name, *target,
                 argument.help)
      ->capture_default_str()
      ->check([](const std::string& text) { return text.empty() ? "must not be empty" : ""; })
      ->required(!name.starts_with("--") && !name.starts_with('['));
}

void Declare(CLI::App& app, const Argument& argument, bool* target) {
  app.add_flag(argument.name + ",!--no-" + argument.name.substr(2), *target, argument.help);
}

// CLI11's own conversion would read 08000 as octal.
void Declare(CLI::App& app, const Argument& argument, IntegerValue value) {
  const auto store = [name = argument.name, value](const std::string& text) {
    const char* end = text.data() + text.size();
    const auto [rest, error] = std::from_chars(text.data(), end, *value.target);
    if (error != std::errc() || rest != end || *value.target < value.min ||
        *value.target > value.max) {
      throw CLI::ValidationError(
          name, fmt::format("'{}' is not an integer from {} to {}", text, value.min, value.max));
    }
  };
  app.add_option_function<std::string>(argument.name, store, argument.help)
      ->type_name("INT")
      ->default_str(*value.target >= value.min ? std::to_string(*value.target) : "");
}

void Declare(CLI::App& app, const Argument& argument, NumberValue value) {
  const auto store = [name = argument.name, value](double number) {
    if (std::isnan(number) || number < value.min || number > value.max) {
      throw CLI::ValidationError(name, fmt::format("must be from {} to {}", value.min, value.max));
    }
    *value.target = number;
  };
  CLI::Option* option = app.add_option_function<double>(argument.name, store, argument.help);
  if (*value.target >= value.min) option->default_str(fmt::to_string(*value.target));
}

void Declare(CLI::App& app, const Argument& argument, ChoiceValue value) {
  const std::vector<std::string> choices(value.choices.begin(), value.choices.end());
  app.add_option(argument.name, *value.target, argument.help)
      ->capture_default_str()
      ->transform(CLI::IsMember(choices, CLI::ignore_case));
}

void Declare(CLI::App& app, const Argument& argument, OutputValue value) {
  const auto store = [value](const std::string& name) {
    *value.target = name.empty() ? "-" : name;
  };
  app.add_option_function<std::string>(argument.name, store, argument.help)
      ->expected(0, 1)
      ->type_name("[FILE]");
}

template <typename T>
void Declare(CLI::App& app, const Argument& argument, std::vector<T>* target) {
  app.add_option(argument.name, *target, argument.help)
      ->allow_extra_args(!std::is_arithmetic_v<T>)
      ->delimiter(std::is_arithmetic_v<T> ? ',' : '\0')
      ->required(!argument.name.starts_with("--"))
      ->take_all();
}

// For a value with a unit, which `parse` reads.
template <typename Target, typename Parse>
CLI::Option* DeclareParsed(CLI::App& app, const Argument& argument, Target* target, Parse parse) {
  const auto store = [name = argument.name, target, parse](const std::string& text) {
    const auto value = parse(text);
    if (!value) throw CLI::ValidationError(name, value.error().message);
    *target = *value;
  };
  return app.add_option_function<std::string>(argument.name, store, argument.help);
}

void Declare(CLI::App& app, const Argument& argument, ByteSizeValue value) {
  DeclareParsed(app, argument, value.target, ParseByteSize)->type_name("SIZE");
}

void Declare(CLI::App& app, const Argument& argument, DurationValue value) {
  DeclareParsed(app, argument, value.target, ParseDuration)
      ->type_name("TIME")
      ->default_str(value.target->count() > 0 ? fmt::format("{}ms", value.target->count()) : "");
}

// A script whose secret is missing leaves an empty variable, which CLI11 takes for none, or a flag
// with no value, which takes the next flag for one. Neither may start a server.
void CheckKeys(const CLI::App& subcommand) {
  for (const CLI::Option* option : subcommand.get_options()) {
    const std::string& variable = option->get_envname();
    if (!variable.ends_with("_KEY")) continue;
    const char* value = std::getenv(variable.c_str());
    if (option->empty() && value != nullptr && *value == '\0') {
      throw CLI::ValidationError(variable, "must not be empty; give it a key, or unset it");
    }
    if (!option->empty() && option->results().back().starts_with("--")) {
      throw CLI::ValidationError(option->get_name(), "must not be empty, nor begin with --");
    }
  }
}

int Main(int argc, char** argv) {
  const std::vector<Command> commands = {ServeCommand(),  StoreCommand(),  PullCommand(),
                                         ListCommand(),   RemoveCommand(), PlanCommand(),
                                         BenchCommand(),  GateCommand(),   QualityCommand(),
                                         ReplayCommand(), LintCommand()};
  CLI::App app("Serves language models on a paged, prefix-shared KV cache.", "kvkeep");
  app.set_version_flag("--version", "kvkeep " KVKEEP_VERSION);
  app.require_subcommand(0, 1);
  // Of a repeated flag the last counts, so that a script can override a list of defaults.
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  for (const Command& command : commands) {
    CLI::App& subcommand = *app.add_subcommand(command.name, command.help);
    for (const std::string& alias : command.aliases) subcommand.alias(alias);
    for (const Argument& argument : command.arguments) {
      std::visit([&](auto value) { Declare(subcommand, argument, value); }, argument.value);
      subcommand.get_options().back()->envname(argument.variable);
    }
  }
  try {
    app.parse(argc, argv);
    for (const CLI::App* subcommand : app.get_subcommands()) CheckKeys(*subcommand);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  for (const Command& command : commands) {
    if (!app.got_subcommand(command.name)) continue;
    const Status status = command.run();
    if (!status) spdlog::error(status.error().message);
    return status ? 0 : kFailure;
  }
  std::cerr << app.help();
  return kBadUsage;
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) {
  // A closed pipe or a limit on file size is an error to report, not a reason to die.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    spdlog::set_default_logger(spdlog::stderr_color_mt("kvkeep"));
    spdlog::set_pattern("%Y-%m-%d %T %^%l%$: %v");
    return kvkeep::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "kvkeep: " << error.what() << '\n';
    return kvkeep::kFailure;
  }
}
