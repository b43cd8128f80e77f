// kvkeep bench
#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <random>

#include "cli/bench_progress.h"
#include "cli/command.h"
#include "cli/output.h"
#include "cli/resources.h"
#include "tools/bench/html_report.h"
#include "tools/bench/measure.h"
#include "tools/bench/run_file.h"
#include "tools/bench/text_report.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;
using bench::Run;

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

Status Refuse(std::string message) { return Fail(ErrorCode::kInvalidArgument, std::move(message)); }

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
Status Complete(BenchFlags& flags) {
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
  if (flags.endpoint.url.ends_with(".json")) return Refuse("put --compare before a saved run");
  if (!flags.endpoint.url.empty()) return {};
  if (flags.saved_runs.empty()) return Refuse("give a server's URL, or saved runs with --compare");
  if (!flags.json.empty() || !flags.label.empty()) {
    return Refuse("--json and --label are for a new run, which needs a URL");
  }
  return {};
}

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
      return Refuse(output + " is named twice, so one run or report would overwrite another");
    }
    taken.push_back(resolve(output));
  }
  return {};
}

Result<std::vector<Run>> ReadSavedRuns(const BenchFlags& flags) {
  std::vector<Run> runs;
  for (const fs::path path : flags.saved_runs) {
    Result<Run> run = bench::ReadRun(path);
    if (!run) return Fail(run.error());
    if (run->label.empty()) run->label = path.stem();
    runs.push_back(std::move(*run));
  }
  return runs;
}

Result<Run> MeasureNewRun(const BenchFlags& flags) {
  RaiseOpenFileLimit();
  StopOnSignals();
  Result<Run> run = bench::Measure(flags.endpoint, flags.settings,
                                   {&stop_requested, ProgressDisplay(flags.settings.sweep)});
  if (run) run->label = flags.label;
  return run;
}

Status SaveJson(const BenchFlags& flags, const Run& run) {
  if (flags.json.empty()) return {};
  const std::string json = bench::ToJson(run);
  return flags.has_json_file() ? WriteOutput(flags.json, json) : Print(json);
}

Status Verdict(const Run& run) {
  if (run.was_interrupted) return Fail(ErrorCode::kUnavailable, "interrupted");
  const auto has_success = [](const bench::Step& step) { return step.summary.succeeded > 0; };
  if (std::ranges::any_of(run.steps, has_success)) return {};
  return Fail(ErrorCode::kUnavailable, "every request failed");
}

void NumberRepeatedLabels(std::vector<Run>& runs) {
  std::map<std::string, int> counts;
  for (Run& run : runs) {
    const int count = ++counts[run.label];
    if (count > 1) run.label += fmt::format(" ({})", count);
  }
}

Status Bench(BenchFlags& flags) {
  if (Status status = Complete(flags); !status) return status;
  if (Status status = CheckOutputs(flags); !status) return status;
  Result<std::vector<Run>> runs = ReadSavedRuns(flags);
  if (!runs) return Fail(runs.error());

  std::vector<Status> outcomes;  // One output that fails must not cost the others.
  Status verdict;
  if (!flags.endpoint.url.empty()) {
    Result<Run> run = MeasureNewRun(flags);
    if (!run) return Fail(run.error());
    outcomes.push_back(SaveJson(flags, *run));
    verdict = Verdict(*run);
    if (run->label.empty()) {
      run->label = flags.has_json_file() ? fs::path(flags.json).stem().string() : run->url;
    }
    runs->push_back(std::move(*run));
  }
  NumberRepeatedLabels(*runs);
  if (!flags.html.empty()) outcomes.push_back(WriteOutput(flags.html, bench::RenderHtml(*runs)));
  if (flags.json == "-") {
    std::cerr << bench::RenderText(*runs);
  } else {
    outcomes.push_back(Print(bench::RenderText(*runs)));
  }
  const auto failed = std::ranges::find_if_not(outcomes, &Status::has_value);
  return failed == outcomes.end() ? verdict : *failed;
}

std::vector<Argument> Arguments(BenchFlags& flags) {
  constexpr int32_t kMaxTokens = 1'000'000;
  bench::EndpointOptions& endpoint = flags.endpoint;
  bench::WorkloadSettings& workload = flags.settings.workload;
  bench::Load& load = flags.settings.load;
  return {
      {"[URL]", &endpoint.url, "An OpenAI-compatible server, with or without /v1"},
      {"--model", &endpoint.model, "The model to ask for (default: the first that it lists)"},
      {"--api-key", &endpoint.api_key, "The server's key (default: OPENAI_API_KEY)"},
      {"--ca-file", &endpoint.ca_file, "A PEM file of the certificates to trust for https"},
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
          .arguments = Arguments(*flags),
          .run = [flags] { return Bench(*flags); }};
}

}  // namespace kvkeep
