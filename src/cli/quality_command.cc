// kvkeep quality
#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "cli/command.h"
#include "cli/kv_choice.h"
#include "cli/output.h"
#include "cli/resources.h"
#include "server/llama/model.h"
#include "server/quality/assess.h"
#include "tools/pull/pull.h"
#include "tools/quality/measure.h"

namespace kvkeep {
namespace {

struct QualityFlags {
  quality::MeasureOptions measure;
  bool json = false;
  std::string dtypes = "fp8,int8,int8/int4,int4";
  double max_kl = -1;
  int32_t block_tokens = kDefaultBlockTokens;
  int32_t threads = 0;
};

// With f16 first, and no name twice.
Result<std::vector<std::string>> SettingNames(const std::string& list) {
  std::vector<std::string> names = {KvFormatName({})};
  std::istringstream items(list);
  for (KvChoice choice; std::getline(items, choice.dtype, ',');) {
    if (Status checked = CheckKvChoice(choice); !checked) return Fail(checked.error());
    const std::string name = choice.is_fit() ? "fit" : KvFormatName(*ParseKvFormat(choice.dtype));
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return names;
}

Status Quality(const QualityFlags& flags) {
  // These come first, so that their faults are reported before a long download.
  const Result<std::vector<std::string>> names = SettingNames(flags.dtypes);
  if (!names) return Fail(names.error());
  const Result<std::string> content = quality::ReadText(flags.measure.text_file);
  if (!content) return Fail(content.error());
  const auto model = PullModel(flags.measure.model).and_then([](const std::filesystem::path& gguf) {
    return Model::Load(gguf, UsableMemoryBytes());
  });
  if (!model) return Fail(model.error());

  const ExecutorOptions options{
      .threads = flags.threads > 0 ? flags.threads : UsableCores(AllowedCpus()),
      .block_tokens = flags.block_tokens};
  quality::MeasureOptions measure = flags.measure;
  measure.settings = *names;
  measure.memory_bytes = UsableMemoryBytes();
  measure.progress = LoggedProgress();
  measure.make_executor = [&](const std::string& name) {
    const KvChoice choice{.dtype = name, .max_kl = flags.max_kl};
    const Result<quality::Formats> formats = choice.is_fit()
                                                 ? ChooseKvFormats(**model, choice, options)
                                                 : quality::Formats{*ParseKvFormat(name)};
    return formats.and_then(MeasuringExecutors(**model, options));
  };
  const Result<quality::Results> results = quality::MeasureSettings(**model, *content, measure);
  if (!results) return Fail(results.error());
  return Print(flags.json ? quality::ToJson(*results) : quality::RenderText(*results));
}

}  // namespace

Command QualityCommand() {
  const auto flags = std::make_shared<QualityFlags>();
  quality::MeasureOptions& measure = flags->measure;
  return {
      .name = "quality",
      .help = "Measure what each lossy KV setting costs on a model",
      .arguments =
          {{"MODEL", &measure.model, kModelHelp},
           {"--text", &measure.text_file, "A file of UTF-8 text (default: a built-in text)"},
           {"--json", &flags->json, "Print JSON instead of a table"},
           {"--kv-cache-dtype", &flags->dtypes,
            "Settings to compare with f16, as `serve` takes them, with commas between"},
           MaxKlArgument(flags->max_kl, fmt::format("The bound of the setting `fit` (default: {})",
                                                    quality::kDefaultFitKl)),
           {"--chunks", IntegerValue{&measure.chunking.chunks, 1, 100'000},
            "How many chunks of the text to run (default: up to 4)"},
           {"--chunk-tokens",
            IntegerValue{&measure.chunking.chunk_tokens, quality::kMinChunkTokens, 1 << 24},
            "A chunk's length; its second half is scored (default: up to 1024)"},
           {"--retrieval", &measure.retrieval, "Measure long-context retrieval (default: on)"},
           {"--retrieval-tokens", IntegerValue{&measure.retrieval_tokens, 256, 1 << 24},
            "The context that facts are retrieved from (default: up to 4096)"},
           {"--block-size", IntegerValue{&flags->block_tokens, 16, 256},
            "Tokens in a KV block, of which a sequence's first stays at 16 bits"},
           {"--threads", IntegerValue{&flags->threads, 1, 512},
            "Compute threads (default: the physical cores that this process may use)"}},
      .run = [flags] { return Quality(*flags); }};
}

}  // namespace kvkeep
