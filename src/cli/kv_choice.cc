#include "cli/kv_choice.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <memory>
#include <utility>

#include "lib/base/instant.h"
#include "lib/base/strings.h"
#include "server/quality/assess.h"
#include "tools/quality/measure.h"

namespace kvkeep {
namespace {

// Each token of a step has a row of logits, which is up to a megabyte.
constexpr int32_t kMeasuringStepTokens = 128;
constexpr std::chrono::seconds kProgressInterval(5);

std::string DescribeLoss(const quality::Measurement& measurement) {
  return fmt::format(
      "KL divergence {:.3g}, top token the same {:.1f}% of the time, perplexity {:.2f} against "
      "{:.2f} with f16",
      measurement.kl, 100 * measurement.top_token_agreement, measurement.perplexity,
      measurement.reference_perplexity);
}

Result<quality::Assessment> AssessChoice(Model& model, const KvChoice& choice,
                                         ExecutorOptions options) {
  using quality::Probe;
  Result<quality::Text> text = quality::TokenizeText(model.vocabulary(), quality::BuiltinText(),
                                                     int64_t{Probe::kChunks} * Probe::kChunkTokens);
  if (!text) return Fail(text.error());
  if (std::ssize(text->tokens) < int64_t{Probe::kChunks} * Probe::kChunkTokens) {
    return Fail(ErrorCode::kUnsupported,
                "cannot measure a lossy KV setting: this model's tokenizer drops most of a text");
  }
  if (options.max_model_len > 0) {
    options.max_model_len =
        std::max(options.max_model_len, std::min(Probe::kChunkTokens, model.trained_context()));
  }
  bool announced = false;
  const auto progress = [&, log = LoggedProgress()](std::string_view place) {
    if (!std::exchange(announced, true)) {
      spdlog::info("{}, once for this model: {} passes of {} tokens",
                   choice.is_fit() ? "Fitting the KV format of each layer" : "Measuring KV loss",
                   choice.is_fit() ? "up to 31" : "4", Probe::kChunkTokens);
    }
    log(place);
  };
  const quality::Subject subject{MeasuringExecutors(model, options), std::move(*text), progress,
                                 /*recall_only=*/!options.numerics_id.empty()};
  if (!choice.is_fit()) return quality::AssessSetting(subject, {*ParseKvFormat(choice.dtype)});
  return quality::AssessFit(subject, choice.max_kl < 0 ? quality::kDefaultFitKl : choice.max_kl);
}

}  // namespace

bool KvChoice::is_fit() const { return ToLower(Trim(dtype)) == "fit"; }

Argument MaxKlArgument(double& max_kl, std::string help) {
  return {"--kv-max-kl", NumberValue{&max_kl, 0, std::numeric_limits<double>::infinity()},
          std::move(help)};
}

Status CheckKvChoice(const KvChoice& choice) {
  if (choice.is_fit() || ParseKvFormat(choice.dtype)) return {};
  return Fail(
      ErrorCode::kInvalidArgument,
      fmt::format("--kv-cache-dtype is {:?}, but must be fit, {}", choice.dtype, kKvFormatSyntax));
}

Result<quality::Formats> ChooseKvFormats(Model& model, const KvChoice& choice,
                                         const ExecutorOptions& options,
                                         const std::string& adopted_id) {
  if (!choice.is_fit() && !ParseKvFormat(choice.dtype)->quantised()) return quality::Formats(1);
  ExecutorOptions adopting = options;
  adopting.numerics_id = adopted_id;
  Result<quality::Assessment> assessment = AssessChoice(model, choice, adopting);
  if (!assessment && !adopted_id.empty()) assessment = AssessChoice(model, choice, options);
  if (!assessment) return Fail(assessment.error());
  if (!assessment->stored) {
    spdlog::warn("KV loss will be measured again next time: {}",
                 assessment->stored.error().message);
  }
  const quality::Measurement& measurement = assessment->measurement;
  const std::string setting = quality::Describe(measurement.formats);
  const auto max_kl = choice.max_kl < 0 ? std::nullopt : std::optional(choice.max_kl);
  const quality::Verdict verdict = quality::Judge(measurement, max_kl, model.vocabulary().size());
  if (verdict == quality::Verdict::kRefuse) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} KV loses too much on this model: {}. The limit is {}. Use a wider "
                            "--kv-cache-dtype or fit, or insist with --kv-max-kl {:.2g}",
                            setting, DescribeLoss(measurement),
                            max_kl.value_or(quality::kRefusalKl), 1.1 * measurement.kl));
  }
  if (choice.is_fit()) {
    spdlog::info("KV fit for a KL divergence of up to {}: {}",
                 max_kl.value_or(quality::kDefaultFitKl), setting);
  }
  spdlog::info("KV loss{}: {}", assessment->recalled ? ", as measured before" : "",
               DescribeLoss(measurement));
  if (verdict == quality::Verdict::kWarn) {
    spdlog::warn(
        "{} KV changes this model's answers a great deal; `kvkeep quality` compares the "
        "settings",
        choice.is_fit() ? "The fitted" : setting);
  }
  return measurement.formats;
}

quality::ExecutorFactory MeasuringExecutors(Model& model, ExecutorOptions options) {
  options.max_step_tokens = kMeasuringStepTokens;
  options.max_step_sequences = 1;
  options.kv_cache_bytes = std::numeric_limits<int64_t>::max();  // The pages are the caller's.
  return [&model, options](const quality::Formats& formats) mutable {
    options.kv_formats = formats;
    return model.CreateExecutor(options);
  };
}

quality::Progress LoggedProgress() {
  return [next = std::make_shared<Instant>()](std::string_view place) {
    const Instant now = std::chrono::steady_clock::now();
    if (now < *next) return;
    *next = now + kProgressInterval;
    spdlog::info(place);
  };
}

}  // namespace kvkeep
