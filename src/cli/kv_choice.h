// From --kv-cache-dtype and --kv-max-kl to the formats of a model's layers, with their loss
// measured and logged.
#pragma once

#include <string>

#include "cli/command.h"
#include "server/llama/model.h"
#include "server/quality/formats.h"

namespace kvkeep {

struct KvChoice {
  std::string dtype = "auto";
  double max_kl = -1;  // Negative if it was not given.

  bool is_fit() const;
};

Argument MaxKlArgument(double& max_kl, std::string help);

// All that can be checked without the model.
Status CheckKvChoice(const KvChoice& choice);

// Runs the model, the first time that a lossy setting is chosen for it, and refuses a setting that
// loses too much. `options` are those of the executor that will serve. What is remembered for
// `adopted_id`, unless that is empty, comes first: its blocks hit only in the formats of its fit.
Result<quality::Formats> ChooseKvFormats(Model& model, const KvChoice& choice,
                                         const ExecutorOptions& options,
                                         const std::string& adopted_id = "");

// Makes executors for measuring, with the threads, blocks and context of `options`. Borrows
// `model`.
quality::ExecutorFactory MeasuringExecutors(Model& model, ExecutorOptions options);

// Logs the first report at once, and then one every few seconds.
quality::Progress LoggedProgress();

}  // namespace kvkeep
