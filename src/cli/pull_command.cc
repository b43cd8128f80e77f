// kvkeep pull
#include <memory>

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

}  // namespace kvkeep
