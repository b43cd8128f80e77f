// What `kvkeep quality` found, as a table and as JSON.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "lib/base/units.h"
#include "lib/json/json.h"
#include "server/quality/formats.h"
#include "tools/quality/measure.h"
#include "tools/report/table.h"
#include "tools/report/text.h"

namespace kvkeep::quality {
namespace {

constexpr int kJsonVersion = 1;
constexpr int32_t kSequenceTokens = 2048;

int64_t SequenceBytes(const Layout& layout) {
  return layout.PeakBytes(kSequenceTokens, /*step_tokens=*/1);
}

// How many times the tokens of `reference` fit in the same memory, in sequences of 2,048 tokens.
// Scales, the 16-bit first block and the padding of blocks are counted.
double TokensRatio(const Layout& layout, const Layout& reference) {
  return static_cast<double>(SequenceBytes(reference)) / SequenceBytes(layout);
}

int64_t BytesPerToken(const Layout& layout) {
  int64_t bytes = 0;
  for (const LayerPlacement& layer : layout.layers()) bytes += layer.shape.bytes_per_token();
  return bytes;
}

std::vector<std::string> Row(const SettingResult& setting, const SettingResult& reference) {
  const Loss& loss = setting.loss;
  std::vector<std::string> row = {
      setting.name,
      report::FormatNumber(static_cast<double>(BytesPerToken(setting.layout))),
      fmt::format("{:.2f}x", TokensRatio(setting.layout, reference.layout)),
      fmt::format("{:.6f}", loss.kl()),
      fmt::format("{:.6f}", loss.kl_standard_error()),
      report::FormatPercent(loss.top_token_agreement()),
      fmt::format("{:.3f}", loss.perplexity()),
      fmt::format("{:+.2f}%", 100 * (loss.perplexity() / reference.loss.perplexity() - 1))};
  if (const std::optional<Retrieval>& retrieval = setting.retrieval) {
    row.push_back(fmt::format("{}/{}", retrieval->found, retrieval->facts));
    row.push_back(fmt::format("{:.3f}", retrieval->probability));
  }
  return row;
}

std::string Legend(const Results& results) {
  std::string legend = fmt::format(
      "Bytes a token count scales. Tokens: how many fit in the same memory, in sequences of {},\n"
      "with the 16-bit first block and padding counted.\n"
      "KL divergence, top token and perplexity: against f16, on the second half of {} chunk{} of "
      "{} tokens\nof {}.\n",
      kSequenceTokens, results.chunking.chunks, results.chunking.chunks == 1 ? "" : "s",
      results.chunking.chunk_tokens,
      results.text_file.empty() ? "the built-in text" : report::Printable(results.text_file));
  if (const Layout& layout = results.settings.front().layout; layout.has_state()) {
    legend += fmt::format("Tokens also count a sequence's recurrent state, which stays at {}.\n",
                          FormatByteSize(layout.StateBytes()));
  }
  if (results.retrieval_tokens > 0) {
    legend += fmt::format(
        "Retrieval: codes recalled exactly from {} tokens, and the mean probability of a code.\n",
        results.retrieval_tokens);
  }
  for (const SettingResult& setting : results.settings) {
    const std::string layers = Describe(FormatsOf(setting.layout));
    if (layers.empty() || layers == setting.name) continue;
    legend += fmt::format("{} is {}.\n", setting.name, layers);
  }
  return legend;
}

Json SettingJson(const SettingResult& setting, const SettingResult& reference) {
  Json layers = Json::array();
  for (const KvFormat format : FormatsOf(setting.layout)) layers.push_back(KvFormatName(format));
  Json json = {{"kv_cache_dtype", setting.name},
               {"bytes_per_token", BytesPerToken(setting.layout)},
               {"bytes_per_2048_tokens", SequenceBytes(setting.layout)},
               {"tokens_ratio", TokensRatio(setting.layout, reference.layout)},
               {"kl_divergence", setting.loss.kl()},
               {"kl_standard_error", setting.loss.kl_standard_error()},
               {"top_token_agreement", setting.loss.top_token_agreement()},
               {"perplexity", setting.loss.perplexity()},
               {"perplexity_ratio", setting.loss.perplexity() / reference.loss.perplexity()},
               {"retrieval", nullptr},
               {"layers", layers}};
  if (const std::optional<Retrieval>& retrieval = setting.retrieval) {
    json["retrieval"] = {{"score", static_cast<double>(retrieval->found) / retrieval->facts},
                         {"found", retrieval->found},
                         {"facts", retrieval->facts},
                         {"probability", retrieval->probability}};
  }
  return json;
}

}  // namespace

std::string RenderText(const Results& results) {
  report::Table table{.header = {"KV", "Bytes a token", "Tokens", "KL divergence", "+/-",
                                 "Top token", "Perplexity", "Change"}};
  if (results.retrieval_tokens > 0) {
    table.header.insert(table.header.end(), {"Retrieval", "Probability"});
  }
  for (const SettingResult& setting : results.settings) {
    table.rows.push_back(Row(setting, results.settings.front()));
  }
  return report::RenderText(table) + "\n" + Legend(results);
}

std::string ToJson(const Results& results) {
  Json settings = Json::array();
  for (const SettingResult& setting : results.settings) {
    settings.push_back(SettingJson(setting, results.settings.front()));
  }
  const Json json = {{"version", kJsonVersion},
                     {"model", results.model},
                     {"text", results.text_file.empty() ? Json() : Json(results.text_file)},
                     {"chunks", results.chunking.chunks},
                     {"chunk_tokens", results.chunking.chunk_tokens},
                     {"scored_tokens", results.settings.front().loss.positions()},
                     {"retrieval_tokens", results.retrieval_tokens},
                     {"settings", settings}};
  return ToIndentedText(json);
}

}  // namespace kvkeep::quality
