#include "tools/bench/measure.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "tools/bench/sweep.h"

namespace kvkeep::bench {

Result<Run> Measure(const EndpointOptions& options, const Settings& settings,
                    const Control& control) {
  if (const Status status = Check(settings); !status) return Fail(status.error());
  HttpClient client;
  const Result<Endpoint> endpoint = Endpoint::Open(options, client, *control.stop);
  if (!endpoint) return Fail(endpoint.error());

  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  Run run = {.started_at = fmt::format("{:%FT%TZ}", now),
             .url = endpoint->Quote(endpoint->options().url),
             .model = endpoint->Quote(endpoint->options().model),
             .uses_completions = options.uses_completions,
             .ignore_eos = endpoint->options().ignore_eos,
             .workload = settings.workload,
             .sweep = settings.sweep};
  std::optional<double> value = settings.sweep_values.empty() ? 0 : settings.sweep_values.front();
  while (value) {
    run.steps.push_back(
        RunStep(*endpoint, client, settings.workload, LoadAt(settings, *value), control));
    std::ranges::sort(run.steps, {},
                      [&](const Step& step) { return SweptValue(run.sweep, step.load); });
    run.was_interrupted = *control.stop;
    value = run.was_interrupted ? std::nullopt : NextSweepValue(settings, run);
  }
  run.cliff = FindCliff(run);
  return run;
}

}  // namespace kvkeep::bench
