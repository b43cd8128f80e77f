// kvkeep lint
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <memory>

#include "cli/chat_flags.h"
#include "cli/command.h"
#include "cli/output.h"
#include "kvkeep/layout.h"
#include "server/llama/vocabulary.h"
#include "tools/lint/lint.h"
#include "tools/pull/pull.h"
#include "tools/report/text.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxLintedBytes = int64_t{1} << 30;

struct LintFlags {
  std::string requests;
  std::string model;
  ChatFlags chat;
  int32_t block_tokens = kDefaultBlockTokens;
  double min_hit_rate = 0;
  bool json = false;
};

Status ReportLint(const LintFlags& flags, const lint::Results& results) {
  if (const auto& skipped = results.first_skipped) {
    const std::string cause =
        report::Printable(AtLine(flags.requests, skipped->line, skipped->error).message);
    if (results.requests == 0) {
      return Fail(ErrorCode::kInvalidArgument, "the server would refuse every request. " + cause);
    }
    spdlog::warn("Skipped what the server would refuse, first at {}", cause);
  }
  Status printed = Print(flags.json ? lint::ToJson(results) : lint::RenderText(results));
  if (!printed) return printed;
  if (results.as_sent.hit_rate() >= flags.min_hit_rate) return {};
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("the hit rate of {:.4f} is below --min-hit-rate {}",
                          results.as_sent.hit_rate(), flags.min_hit_rate));
}

Status LintFile(const LintFlags& flags) {
  if (flags.model.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "--model is required: prompts depend on its tokenizer and chat template");
  }
  // These come first, so that their faults are reported before a long download.
  const Result<ChatOptions> chat = LoadChatOptions(flags.chat);
  if (!chat) return Fail(chat.error());
  const auto log = ReadRequestFile(flags.requests, kMaxLintedBytes);
  if (!log) return Fail(log.error());
  const Result<VocabularyFile> model = PullModel(flags.model).and_then(LoadVocabulary);
  if (!model) return Fail(model.error());
  PromptBuilder prompts(model->vocabulary, model->trained_context, *chat);
  prompts.set_model_has_state(model->has_state);
  if (Status ready = prompts.chat().Prepare();
      !ready && ready.error().code == ErrorCode::kUnsupported) {
    return ready;
  }
  return lint::Lint(*log, prompts, flags.block_tokens).and_then([&](const lint::Results& results) {
    return ReportLint(flags, results);
  });
}

}  // namespace

Command LintCommand() {
  const auto flags = std::make_shared<LintFlags>();
  return {.name = "lint",
          .help = "Find where a log of requests wastes the cache",
          .arguments =
              Concatenate({{{"REQUESTS", &flags->requests,
                             "A file of OpenAI-style request bodies, one on each line"},
                            {"--model", &flags->model, kModelHelp},
                            {"--block-size", IntegerValue{&flags->block_tokens, 1, 4096},
                             "Tokens in a KV block of the server"},
                            {"--min-hit-rate", NumberValue{&flags->min_hit_rate, 0, 1},
                             "Fail if a smaller share of prompt tokens would hit, from 0 to 1"},
                            {"--json", &flags->json, "Print JSON instead of text"}},
                           ChatArguments(flags->chat)}),
          .run = [flags] { return LintFile(*flags); }};
}

}  // namespace kvkeep
