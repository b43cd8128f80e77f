// kvkeep bench
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <random>

#include "cli/command.h"
#include "cli/output.h"
#include "cli/resources.h"
#include "tools/bench/load.h"
#include "tools/bench/report.h"
#include "tools/bench/run_file.h"

namespace kvkeep {
namespace {

namespace option = indicators::option;

// A progress bar for each step, on standard error.
class StepBars {
 public:
  explicit StepBars(bench::SweepKind sweep) : sweep_(sweep) {}
  StepBars(const StepBars&) = delete;
  StepBars& operator=(const StepBars&) = delete;
  ~StepBars() {
    if (bar_ && !bar_->is_completed()) std::cerr << '\n';
  }

  void Show(const bench::Progress& progress) {
    const double value = bench::SweptValue(sweep_, progress.load);
    if (!bar_ || value != value_) Begin(value, progress.load.requests);
    if (bar_->is_completed()) return;
    bar_->set_option(option::PostfixText(
        fmt::format("{}/{}, {} failed", progress.ended, progress.load.requests, progress.failed)));
    bar_->set_progress(progress.ended);
  }

 private:
  void Begin(double value, int32_t requests) {
    value_ = value;
    const std::string_view name = bench::kSweepNames[static_cast<size_t>(sweep_)];
    bar_.emplace(option::Stream(std::cerr), option::BarWidth(24), option::MaxProgress(requests),
                 option::ShowElapsedTime(true),
                 option::PrefixText(value > 0 ? fmt::format("{} {:<5} ", name, value) : ""));
  }

  bench::SweepKind sweep_;
  double value_ = 0;
  std::optional<indicators::ProgressBar> bar_;
};

// Only on a terminal. The last line is ended when the function is destroyed.
std::function<void(const bench::Progress&)> ProgressDisplay(bench::SweepKind sweep) {
  if (isatty(STDERR_FILENO) == 0) return [](const bench::Progress&) {};
  return [bars = std::make_shared<StepBars>(sweep)](const bench::Progress& progress) {
    bars->Show(progress);
  };
}

namespace fs = std::filesystem;

struct BenchFlags {
  bench::EndpointOptions endpoint;
  bench::Settings settings = {.workload = {.seed = -1}};
  std::string workload = "shared";
  std::string sweep = "none";
  std::string label;
  std::string json;  // "-" for standard output.
  std::string html;
  std::vector<std::string> saved_runs;

  bool has_json_file() const { return !json.empty() && json != "-"; }
};

std::atomic<bool> stop_requested = false;

// A second signal has its usual effect.
void StopOnSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int) { stop_requested = true; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

// In `--json URL` and `--compare FILE URL`, the flag has taken the URL for a file.
void RecoverUrl(BenchFlags& flags) {
  const auto is_url = [](const auto& text) { return text.find("://") != std::string::npos; };
  if (!flags.endpoint.url.empty()) return;
  if (is_url(flags.json)) {
    flags.endpoint.url = std::exchange(flags.json, "-");
  } else if (const auto found = std::ranges::find_if(flags.saved_runs, is_url);
             found != flags.saved_runs.end()) {
    flags.endpoint.url = *found;
    flags.saved_runs.erase(found);
  }
}

// Fills in what the flags leave open.
Status CompleteBenchFlags(BenchFlags& flags) {
  const auto index = [](const auto& names, std::string_view name) {
    return std::ranges::find(names, name) - names.begin();
  };
  bench::WorkloadSettings& workload = flags.settings.workload;
  workload.kind = static_cast<bench::WorkloadKind>(index(bench::kWorkloadNames, flags.workload));
  flags.settings.sweep = static_cast<bench::SweepKind>(index(bench::kSweepNames, flags.sweep));
  if (workload.seed < 0) workload.seed = static_cast<int32_t>(std::random_device()() >> 1);
  const char* key = std::getenv("OPENAI_API_KEY");
  if (flags.endpoint.api_key.empty() && key != nullptr) flags.endpoint.api_key = key;
  RecoverUrl(flags);
  if (flags.endpoint.url.ends_with(".json")) return UsageError("put --compare before a saved run");
  if (!flags.endpoint.url.empty()) return {};
  if (flags.saved_runs.empty())
    return UsageError("give a server's URL, or saved runs with --compare");
  if (!flags.json.empty() || !flags.label.empty()) {
    return UsageError("--json and --label are for a new run, which needs a URL");
  }
  return {};
}

// Before the load, so that a long run is not lost to a mistyped path.
Status CheckOutputs(const BenchFlags& flags) {
  std::vector<std::string> outputs;
  if (flags.has_json_file()) outputs.push_back(flags.json);
  if (!flags.html.empty()) outputs.push_back(flags.html);
  const auto resolve = [](const fs::path& path) {
    std::error_code ignored;
    return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  };
  std::vector<fs::path> taken;
  std::ranges::transform(flags.saved_runs, std::back_inserter(taken), resolve);
  for (const std::string& output : outputs) {
    if (Status status = CheckWritable(output); !status) return status;
    if (std::ranges::count(taken, resolve(output)) > 0) {
      return UsageError(output + " is named twice, so one run or report would overwrite another");
    }
    taken.push_back(resolve(output));
  }
  return {};
}

Result<std::vector<bench::Run>> ReadSavedRuns(const BenchFlags& flags) {
  std::vector<bench::Run> runs;
  for (const fs::path path : flags.saved_runs) {
    Result<bench::Run> run = bench::ReadRun(path);
    if (!run) return Fail(run.error());
    if (run->label.empty()) run->label = path.stem();
    runs.push_back(std::move(*run));
  }
  return runs;
}

Result<bench::Run> MeasureNewRun(const BenchFlags& flags) {
  RaiseOpenFileLimit();
  StopOnSignals();
  Result<bench::Run> run = bench::Measure(flags.endpoint, flags.settings,
                                          {&stop_requested, ProgressDisplay(flags.settings.sweep)});
  if (run) run->label = flags.label;
  return run;
}

Status SaveJson(const BenchFlags& flags, const bench::Run& run) {
  if (flags.json.empty()) return {};
  const std::string json = bench::ToJson(run);
  return flags.has_json_file() ? WriteOutput(flags.json, json) : Print(json);
}

Status Bench(BenchFlags& flags) {
  if (Status status = CompleteBenchFlags(flags); !status) return status;
  if (Status status = CheckOutputs(flags); !status) return status;
  Result<std::vector<bench::Run>> runs = ReadSavedRuns(flags);
  if (!runs) return Fail(runs.error());

  std::vector<Status> outcomes;  // One output that fails must not cost the others.
  Status verdict;
  if (!flags.endpoint.url.empty()) {
    Result<bench::Run> run = MeasureNewRun(flags);
    if (!run) return Fail(run.error());
    outcomes.push_back(SaveJson(flags, *run));
    verdict = bench::CheckSucceeded(*run);
    if (run->label.empty()) {
      run->label = flags.has_json_file() ? fs::path(flags.json).stem().string() : run->url;
    }
    runs->push_back(std::move(*run));
  }
  bench::NumberRepeatedLabels(*runs);
  if (!flags.html.empty()) outcomes.push_back(WriteOutput(flags.html, bench::RenderHtml(*runs)));
  if (flags.json == "-") {
    std::cerr << bench::RenderText(*runs);
  } else {
    outcomes.push_back(Print(bench::RenderText(*runs)));
  }
  const auto failed = std::ranges::find_if_not(outcomes, &Status::has_value);
  return failed == outcomes.end() ? verdict : *failed;
}

std::vector<Argument> BenchArguments(BenchFlags& flags) {
  constexpr int32_t kMaxTokens = 1'000'000;
  bench::EndpointOptions& endpoint = flags.endpoint;
  bench::WorkloadSettings& workload = flags.settings.workload;
  bench::Load& load = flags.settings.load;
  return {
      {"[URL]", &endpoint.url, "An OpenAI-compatible server, with or without /v1"},
      {"--model", &endpoint.model, "The model to ask for (default: the first that it lists)"},
      {"--api-key", &endpoint.api_key, "The server's key (default: OPENAI_API_KEY)"},
      {"--ca-file", &endpoint.tls.ca, "A PEM file of the certificates to trust for https"},
      {"--cert-file", &endpoint.tls.certificate, "A PEM file of a client certificate to show"},
      {"--key-file", &endpoint.tls.key, "Its private key (default: in the same file)"},
      {"--completions", &endpoint.uses_completions, "Use plain completions instead of chat"},
      {"--ignore-eos", &endpoint.ignore_eos,
       "Ask for replies of the full length (default: if the server accepts that)"},
      {"--extra-body", &endpoint.extra_body,
       "A JSON object to merge into every request; null removes a field"},
      {"--timeout", NumberValue{&endpoint.timeout_s, 0.001, 86'400},
       "Seconds from sending a request to giving it up"},
      {"--workload", ChoiceValue{&flags.workload, bench::kWorkloadNames},
       "One shared system prompt, multi-turn chats, questions on documents, or unique prompts"},
      {"--prefix-tokens", IntegerValue{&workload.prefix_tokens, 1, kMaxTokens},
       "Approximate size of each system prompt or document"},
      {"--question-tokens", IntegerValue{&workload.question_tokens, 1, kMaxTokens},
       "Approximate size of the new text in each request"},
      {"--output-tokens", IntegerValue{&workload.output_tokens, 1, kMaxTokens},
       "Size of each reply"},
      {"--working-set", IntegerValue{&load.working_set, 1, bench::kMaxWorkingSet},
       "Documents, or chat users (default: 8)"},
      {"--turns", IntegerValue{&workload.turns, 2, 1000}, "Turns in each chat"},
      {"--seed", IntegerValue{&workload.seed, 0, INT32_MAX},
       "Repeat a run's text and arrivals, which a server may still have cached (default: random)"},
      {"--requests", IntegerValue{&load.requests, 1, bench::kMaxRequests},
       "Requests in the run, or in each step of a sweep (default: 64, or more for a large load)"},
      {"--concurrency", IntegerValue{&load.concurrency, 1, bench::kMaxConcurrency},
       "Requests in flight (default: 1); with --rate, a limit on them"},
      {"--rate", NumberValue{&load.rate, bench::kMinRate, bench::kMaxRate},
       "Poisson arrivals a second"},
      {"--sweep", ChoiceValue{&flags.sweep, bench::kSweepNames},
       "Raise this setting until warm TTFT jumps"},
      {"--sweep-values", &flags.settings.sweep_values,
       "The sweep's steps, such as 2,4,8 (default: search by doubling)"},
      {"--label", &flags.label, "The run's name in reports"},
      {"--json", OutputValue{&flags.json}, "Save the run, to standard output if no file is named"},
      {"--html", &flags.html, "Write a self-contained page of charts to this file"},
      {"--compare", &flags.saved_runs, "Runs saved by --json, to show as well"}};
}

}  // namespace

Command BenchCommand() {
  const auto flags = std::make_shared<BenchFlags>();
  return {.name = "bench",
          .help = "Measure cold and warm latency on any OpenAI-compatible server",
          .arguments = BenchArguments(*flags),
          .run = [flags] { return Bench(*flags); }};
}

}  // namespace kvkeep
