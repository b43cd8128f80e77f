#include "server/quality/assess.h"

#include <fmt/format.h>

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "server/quality/fit.h"

namespace kvkeep::quality {
namespace {

// Raise it when the probe or the search changes, so that old answers are not recalled.
constexpr int64_t kMethodVersion = 1;
// The probe is short, so a fit must hold with this many standard errors to spare.
constexpr double kFitMargin = 2;

using Choose = std::function<Result<Formats>(Probe&, const Layout&)>;

// An executor with `sample` formats tells the model's KV constants, which are the same for every
// lossy setting. It is gone before the probe makes others.
Result<Assessment> Assess(const Subject& subject, const Formats& sample, std::string_view question,
                          const Choose& choose) {
  const Result<ModelInfo> info = subject.create_executor(sample).map(
      [](const std::unique_ptr<Executor>& executor) { return executor->info(); });
  if (!info) return Fail(info.error());
  const Digest key = Hasher()
                         .Add("method", kMethodVersion)
                         .Add("question", question)
                         .Add("model", info->identity)
                         .Add("KV constants", info->kv_constants)
                         .Add("numerics", info->numerics_id)
                         .Add("block tokens", info->layout.block_tokens())
                         .Add("text", std::as_bytes(std::span(subject.text.tokens)))
                         .Finish();
  if (std::optional<Measurement> known = Recall(key)) {
    return Assessment{.measurement = *std::move(known), .recalled = true};
  }
  if (subject.recall_only) return Fail(ErrorCode::kUnavailable, "it has not been measured");
  Result<Probe> probe = Probe::Create(subject);
  if (!probe) return Fail(probe.error());
  const Result<Formats> formats = choose(*probe, info->layout);
  if (!formats) return Fail(formats.error());
  return probe->Measure(*formats).map([&](const Loss& loss) {
    const Measurement measurement{.formats = *formats,
                                  .kl = loss.kl(),
                                  .top_token_agreement = loss.top_token_agreement(),
                                  .perplexity = loss.perplexity(),
                                  .reference_perplexity = probe->reference_loss().perplexity()};
    return Assessment{.measurement = measurement, .stored = Remember(key, measurement)};
  });
}

}  // namespace

Result<Assessment> AssessSetting(const Subject& subject, const Formats& formats) {
  return Assess(subject, formats, Describe(formats),
                [](Probe& /*probe*/, const Layout& layout) { return FormatsOf(layout); });
}

Result<Assessment> AssessFit(const Subject& subject, double max_kl) {
  const auto fit = [max_kl](Probe& probe, const Layout& layout) {
    std::vector<LayerShape> layers;
    for (const LayerPlacement& layer : layout.layers()) layers.push_back(layer.shape);
    const auto rough = [&](const Formats& formats) {
      return probe.Measure(formats, /*chunks=*/1).map([](const Loss& loss) { return loss.kl(); });
    };
    const auto full = [&](const Formats& formats) {
      return probe.Measure(formats).map(
          [](const Loss& loss) { return loss.kl() + kFitMargin * loss.kl_standard_error(); });
    };
    return FitFormats(layers, max_kl, {rough, full});
  };
  return Assess(subject, {{KvType::kInt4, KvType::kInt4}}, fmt::format("fit {}", max_kl), fit);
}

Verdict Judge(const Measurement& measurement, std::optional<double> max_kl, int32_t vocab_size) {
  const bool predicts_text = measurement.reference_perplexity < vocab_size / 2.0;
  const bool refused =
      max_kl ? measurement.kl > *max_kl : predicts_text && measurement.kl > kWreckingKl;
  if (refused) return Verdict::kRefuse;
  return measurement.kl > kHeavyKl ? Verdict::kWarn : Verdict::kServe;
}

}  // namespace kvkeep::quality
