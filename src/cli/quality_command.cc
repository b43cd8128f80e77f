// kvkeep quality
#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "cli/command.h"
#include "cli/kv_choice.h"
#include "cli/output.h"
#include "cli/quality_text.h"
#include "cli/resources.h"
#include "lib/base/units.h"
#include "server/llama/model.h"
#include "server/quality/assess.h"
#include "server/quality/pass.h"
#include "tools/pull/pull.h"
#include "tools/quality/results.h"

namespace kvkeep {
namespace {

constexpr int32_t kDefaultChunks = 4;
constexpr int32_t kDefaultChunkTokens = 1024;
constexpr int32_t kDefaultRetrievalTokens = 4096;
constexpr int32_t kMinChunkTokens = 64;

// Counts that are 0 were not given, and shrink to what the text and the model allow.
struct QualityFlags {
  std::string model;
  std::string text_file;
  bool json = false;
  std::string dtypes = "fp8,int8,int8/int4,int4";
  double max_kl = -1;
  quality::Chunking chunking;
  bool retrieval = true;
  int32_t retrieval_tokens = 0;
  int32_t block_tokens = kDefaultBlockTokens;
  int32_t threads = 0;
};

tl::unexpected<Error> BadRequest(std::string message) {
  return Fail(ErrorCode::kInvalidArgument, std::move(message));
}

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

// Makes every length fit the model and the text, or says why one that was asked for does not.
Result<quality::Text> PrepareText(const Model& model, std::string_view content,
                                  QualityFlags& flags) {
  const int32_t context = model.trained_context();
  if (context < kMinChunkTokens) {
    return BadRequest(fmt::format("the model's context is {} tokens, but {} are needed", context,
                                  kMinChunkTokens));
  }
  auto& [chunks, chunk_tokens] = flags.chunking;
  if (const int32_t asked = std::max(chunk_tokens, flags.retrieval_tokens); asked > context) {
    return BadRequest(fmt::format("{} is {}, but the model's context is {} tokens",
                                  asked == chunk_tokens ? "--chunk-tokens" : "--retrieval-tokens",
                                  asked, context));
  }
  if (flags.retrieval_tokens == 0) {
    flags.retrieval_tokens = std::min(kDefaultRetrievalTokens, context);
  }
  if (!flags.retrieval) flags.retrieval_tokens = 0;
  const int64_t length = chunk_tokens > 0 ? chunk_tokens : std::min(kDefaultChunkTokens, context);
  const int64_t wanted = length * (chunks > 0 ? chunks : kDefaultChunks);
  Result<quality::Text> text =
      TokenizeText(model.vocabulary(), content, std::max<int64_t>(wanted, flags.retrieval_tokens));
  if (!text) return text;

  const int64_t held = std::ssize(text->tokens);
  const int64_t needed = int64_t{std::max(chunks, 1)} * std::max(chunk_tokens, kMinChunkTokens);
  if (held < needed) {
    return BadRequest(fmt::format("{} has {} tokens, but {} are needed; give a longer --text",
                                  flags.text_file.empty() ? "the built-in text" : flags.text_file,
                                  held, needed));
  }
  chunk_tokens = static_cast<int32_t>(std::min(length, held / std::max(chunks, 1)));
  chunks = static_cast<int32_t>(std::min(wanted, held) / chunk_tokens);
  return text;
}

Result<std::vector<std::unique_ptr<Executor>>> CreateExecutors(
    Model& model, const std::vector<std::string>& names, const QualityFlags& flags) {
  const ExecutorOptions options{
      .threads = flags.threads > 0 ? flags.threads : UsableCores(AllowedCpus()),
      .block_tokens = flags.block_tokens};
  std::vector<std::unique_ptr<Executor>> executors;
  int64_t compared_bytes = 0;
  for (const std::string& name : names) {
    const KvChoice choice{.dtype = name, .max_kl = flags.max_kl};
    const Result<quality::Formats> formats = choice.is_fit()
                                                 ? ChooseKvFormats(model, choice, options)
                                                 : quality::Formats{*ParseKvFormat(name)};
    auto executor = formats.and_then(MeasuringExecutors(model, options));
    if (!executor) return Fail(executor.error());
    compared_bytes += quality::Pass::Bytes((*executor)->info().layout, flags.chunking.chunk_tokens);
    executors.push_back(std::move(*executor));
  }
  const int64_t kv_bytes = std::max(
      compared_bytes, quality::Pass::Bytes(executors[0]->info().layout, flags.retrieval_tokens));
  if (model.weight_bytes() + kv_bytes <= UsableMemoryBytes()) return executors;
  return BadRequest(fmt::format(
      "the KV would take {}, which does not fit in memory beside the weights; try fewer settings, "
      "or lower --chunk-tokens or --retrieval-tokens",
      FormatByteSize(kv_bytes)));
}

Result<quality::Results> MeasureSettings(Model& model, const std::vector<std::string>& names,
                                         std::string_view content, QualityFlags flags) {
  const Result<quality::Text> text = PrepareText(model, content, flags);
  if (!text) return Fail(text.error());
  const auto tokenize = [&](std::string_view words) {
    return model.vocabulary().Tokenize(words, /*add_special=*/false);
  };
  const Result<quality::Haystack> haystack =
      flags.retrieval ? quality::MakeHaystack(*text, flags.retrieval_tokens, tokenize)
                      : quality::Haystack();
  if (!haystack) return Fail(haystack.error());
  const auto executors = CreateExecutors(model, names, flags);
  if (!executors) return Fail(executors.error());
  const quality::Progress progress = LoggedProgress();
  const auto losses = quality::Compare(*executors, *text, flags.chunking, progress);
  if (!losses) return Fail(losses.error());

  quality::Results results{flags.model, flags.text_file, flags.chunking, flags.retrieval_tokens};
  for (size_t index = 0; index < names.size(); ++index) {
    Executor& executor = *(*executors)[index];
    results.settings.push_back({names[index], executor.info().layout, (*losses)[index]});
    if (!flags.retrieval) continue;
    const Result<quality::Retrieval> retrieval = quality::Retrieve(executor, *haystack, progress);
    if (!retrieval) return Fail(retrieval.error());
    results.settings.back().retrieval = *retrieval;
  }
  return results;
}

Status Quality(const QualityFlags& flags) {
  // These come first, so that their faults are reported before a long download.
  const Result<std::vector<std::string>> names = SettingNames(flags.dtypes);
  if (!names) return Fail(names.error());
  const Result<std::string> content =
      flags.text_file.empty() ? std::string(quality::BuiltinText()) : ReadTextFile(flags.text_file);
  if (!content) return Fail(content.error());
  const auto model = PullModel(flags.model).and_then([](const std::filesystem::path& gguf) {
    return Model::Load(gguf, UsableMemoryBytes());
  });
  if (!model) return Fail(model.error());
  const Result<quality::Results> results = MeasureSettings(**model, *names, *content, flags);
  if (!results) return Fail(results.error());
  return Print(flags.json ? quality::ToJson(*results) : quality::RenderText(*results));
}

}  // namespace

Command QualityCommand() {
  const auto flags = std::make_shared<QualityFlags>();
  return {
      .name = "quality",
      .help = "Measure what each lossy KV setting costs on a model",
      .arguments =
          {{"MODEL", &flags->model, kModelHelp},
           {"--text", &flags->text_file, "A file of UTF-8 text (default: a built-in text)"},
           {"--json", &flags->json, "Print JSON instead of a table"},
           {"--kv-cache-dtype", &flags->dtypes,
            "Settings to compare with f16, as `serve` takes them, with commas between"},
           MaxKlArgument(flags->max_kl, fmt::format("The bound of the setting `fit` (default: {})",
                                                    quality::kDefaultFitKl)),
           {"--chunks", IntegerValue{&flags->chunking.chunks, 1, 100'000},
            "How many chunks of the text to run (default: up to 4)"},
           {"--chunk-tokens", IntegerValue{&flags->chunking.chunk_tokens, kMinChunkTokens, 1 << 24},
            "A chunk's length; its second half is scored (default: up to 1024)"},
           {"--retrieval", &flags->retrieval, "Measure long-context retrieval (default: on)"},
           {"--retrieval-tokens", IntegerValue{&flags->retrieval_tokens, 256, 1 << 24},
            "The context that facts are retrieved from (default: up to 4096)"},
           {"--block-size", IntegerValue{&flags->block_tokens, 16, 256},
            "Tokens in a KV block, of which a sequence's first stays at 16 bits"},
           {"--threads", IntegerValue{&flags->threads, 1, 512},
            "Compute threads (default: the physical cores that this process may use)"}},
      .run = [flags] { return Quality(*flags); }};
}

}  // namespace kvkeep
