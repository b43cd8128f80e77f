#include "server/quality/assess.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "lib/base/files.h"
#include "lib/base/home.h"
#include "server/quality/fit.h"
#include "server/quality/pass.h"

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

constexpr int kRecordVersion = 1;
constexpr size_t kMaxRecordBytes = 65'536;

Result<std::filesystem::path> RecordPath(const Digest& key) {
  return HomeDirectory().map(
      [&](const std::filesystem::path& home) { return home / "quality" / ToHex(key); });
}

// A record is "VERSION SEAL KL AGREEMENT PERPLEXITY REFERENCE_PERPLEXITY FORMAT...".
std::string Figures(const Measurement& measurement) {
  std::string figures = fmt::format("{} {} {} {}", measurement.kl, measurement.top_token_agreement,
                                    measurement.perplexity, measurement.reference_perplexity);
  for (const KvFormat format : measurement.formats) figures += " " + KvFormatName(format);
  return figures;
}

// Ties the figures to their key, so that a record that is damaged or misplaced does not match.
std::string Seal(const Digest& key, const Measurement& measurement) {
  return ToHex(Hasher().Add("key", key).Add("figures", Figures(measurement)).Finish());
}

}  // namespace

template <typename Visit>
Status Probe::RunChunk(Executor& executor, int32_t index, const Visit& visit) {
  const std::vector<Token> chunk = subject_->text.Chunk(index, chunk_tokens_);
  const std::string setting = Describe(FormatsOf(executor.info().layout));
  Pass pass(executor, chunk_tokens_);
  ++passes_;
  for (const Stretch stretch : SplitChunk(chunk_tokens_, executor.info().max_step_tokens)) {
    subject_->progress(
        fmt::format("Pass {}, token {} of {}: {}", passes_, stretch.begin, chunk_tokens_, setting));
    const Result<LogitRows> rows = pass.Run(chunk, stretch);
    if (!rows) return Fail(rows.error());
    for (size_t row = 0; row < rows->size(); ++row) {
      visit((*rows)[row], chunk[stretch.begin + row + 1]);
    }
  }
  return {};
}

Result<Probe> Probe::Create(const Subject& subject) {
  const Result<std::unique_ptr<Executor>> executor = subject.create_executor({KvFormat()});
  if (!executor) return Fail(executor.error());
  Probe probe(subject);
  probe.chunk_tokens_ = std::min(kChunkTokens, (*executor)->info().max_model_len);
  for (int32_t index = 0; index < kChunks; ++index) {
    std::vector<Prediction>& predictions = probe.reference_.emplace_back();
    const Status ran =
        probe.RunChunk(**executor, index, [&](std::span<const float> logits, Token next) {
          probe.reference_loss_.Add(predictions.emplace_back(logits), logits, next);
        });
    if (!ran) return Fail(ran.error());
  }
  return probe;
}

Result<Loss> Probe::Measure(const Formats& formats, int32_t chunks) {
  if (std::ranges::none_of(formats, &KvFormat::quantised)) return reference_loss_;
  std::vector<Loss>& losses = losses_[Describe(formats)];
  if (std::ssize(losses) < chunks) {
    const Result<std::unique_ptr<Executor>> executor = subject_->create_executor(formats);
    if (!executor) return Fail(executor.error());
    for (auto index = static_cast<int32_t>(losses.size()); index < chunks; ++index) {
      Loss loss;
      const Status ran =
          RunChunk(**executor, index, [&](std::span<const float> logits, Token next) {
            loss.Add(reference_[index][loss.positions()], logits, next);
          });
      if (!ran) return Fail(ran.error());
      losses.push_back(loss);
    }
  }
  Loss total;
  for (int32_t index = 0; index < chunks; ++index) total += losses[index];
  return total;
}

std::optional<Measurement> Recall(const Digest& key) {
  const Result<std::string> record = RecordPath(key).and_then(
      [](const std::filesystem::path& path) { return ReadSmallFile(path, kMaxRecordBytes); });
  std::istringstream words(record.value_or(""));
  int version = 0;
  std::string seal;
  words >> version >> seal;
  Measurement measurement;
  std::string word;
  for (double* figure : {&measurement.kl, &measurement.top_token_agreement, &measurement.perplexity,
                         &measurement.reference_perplexity}) {
    words >> word;
    *figure = std::strtod(word.c_str(), nullptr);  // A stream would not read "inf".
  }
  while (words >> word) measurement.formats.push_back(ParseKvFormat(word).value_or(KvFormat()));
  if (version != kRecordVersion || seal != Seal(key, measurement)) return std::nullopt;
  return measurement;
}

Status Remember(const Digest& key, const Measurement& measurement) {
  return RecordPath(key).and_then([&](const std::filesystem::path& path) {
    return WritePrivateFile(
        path,
        fmt::format("{} {} {}\n", kRecordVersion, Seal(key, measurement), Figures(measurement)),
        IfPresent::kReplace);
  });
}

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
      max_kl ? measurement.kl > *max_kl : predicts_text && measurement.kl > kRefusalKl;
  if (refused) return Verdict::kRefuse;
  return measurement.kl > kWarningKl ? Verdict::kWarn : Verdict::kServe;
}

}  // namespace kvkeep::quality
