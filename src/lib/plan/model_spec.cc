#include "lib/plan/model_spec.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep::plan {
namespace {

std::string DescribeHeads(const LayerShape& layer, int32_t query_heads) {
  if (layer.value_in_key) return fmt::format("a latent of {} (MLA)", layer.key_dim);
  const char* kind = layer.kv_heads == 1 ? "MQA" : "GQA";
  return fmt::format("{} KV head{} of size {}{} ({})", layer.kv_heads,
                     layer.kv_heads == 1 ? "" : "s", layer.key_dim,
                     layer.value_dim == layer.key_dim ? "" : fmt::format("/{}", layer.value_dim),
                     layer.kv_heads == query_heads ? "MHA" : kind);
}

std::string DescribeSpan(AttentionSpan span) {
  if (span.kind == AttentionSpan::Kind::kFull) return "";
  return fmt::format(", in {} of {} tokens",
                     span.kind == AttentionSpan::Kind::kSliding ? "a window" : "chunks",
                     fmt::group_digits(span.tokens));
}

std::string DescribeSideCache(const SideCache& cache) {
  return fmt::format("{} of {}{}", cache.is_index ? "an index key" : "a compressed entry",
                     cache.dim,
                     cache.tokens > 1 ? fmt::format(" for each {} tokens", cache.tokens) : "");
}

}  // namespace

Status CheckSpec(const ModelSpec& model) {
  if (model.layers.empty() && !model.is_recurrent()) {
    return Fail(ErrorCode::kUnsupported,
                "The model has no attention layer and no recurrent one, and so no cache to plan.");
  }
  int64_t bytes = 0;
  for (const LayerShape& layer : model.layers) bytes += layer.bytes_per_token();
  int64_t most_state_bytes = model.is_recurrent() ? std::ranges::max(model.state_bytes) : 0;
  int64_t side_bytes = 0;
  for (const SideCache& cache : model.side_caches) {
    side_bytes += cache.shape().bytes_per_token();
    most_state_bytes = std::max(most_state_bytes, cache.state_bytes);
  }
  if (bytes > kMaxBytesPerToken || most_state_bytes > kMaxStateBlockBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("The model is over the limit of {} bytes a token, or {} of state in a "
                            "layer.",
                            kMaxBytesPerToken, kMaxStateBlockBytes));
  }
  if (side_bytes > kMaxSideBytesPerToken) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("The model's index keys and compressed KV are over the limit of {} "
                            "bytes an entry.",
                            kMaxSideBytesPerToken));
  }
  return {};
}

std::vector<std::string> DescribeLayers(const ModelSpec& model) {
  using Count = std::pair<std::string, int32_t>;
  std::vector<Count> counts;
  const auto add = [&](const std::string& text) {
    auto count = std::ranges::find(counts, text, &Count::first);
    if (count == counts.end()) count = counts.insert(count, {text, 0});
    ++count->second;
  };
  for (const LayerShape& layer : model.layers) {
    add(DescribeHeads(layer, model.query_heads) + DescribeSpan(layer.span));
  }
  for (const SideCache& cache : model.side_caches) add(DescribeSideCache(cache));
  if (model.is_recurrent()) counts.emplace_back("fixed state", model.state_bytes.size());
  std::vector<std::string> lines;
  lines.reserve(counts.size());
  for (const auto& [text, count] : counts) {
    lines.push_back(fmt::format("{} layer{} with {}", count, count == 1 ? "" : "s", text));
  }
  return lines;
}

std::string LooseName(std::string_view name) {
  std::string loose = ToLower(name);
  std::erase_if(loose, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return loose;
}

}  // namespace kvkeep::plan
