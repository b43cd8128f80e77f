// kvkeep pull, list and rm
#include <memory>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/output.h"
#include "tools/pull/pull.h"

namespace kvkeep {

Command PullCommand() {
  const auto model = std::make_shared<std::string>();
  return {.name = "pull",
          .help = "Download or update a model, convert it, and print the path of its GGUF file",
          .arguments = {{"MODEL", model.get(), kModelHelp}},
          .run = [model] {
            return UpdateModel(*model).and_then(
                [](const std::filesystem::path& gguf) { return Print(gguf.string() + '\n'); });
          }};
}

Command ListCommand() {
  return {.name = "list",
          .help = "List the models that have been downloaded or converted",
          .run = [] { return ListModels().and_then(Print); },
          .aliases = {"ls"}};
}

Command RemoveCommand() {
  const auto models = std::make_shared<std::vector<std::string>>();
  return {.name = "rm",
          .help = "Remove models that have been downloaded or converted",
          .arguments = {{"MODEL", models.get(), "A name or an ID, as `kvkeep list` shows them"}},
          .run = [models] { return RemoveModels(*models).and_then(Print); },
          .aliases = {"remove"}};
}

}  // namespace kvkeep
