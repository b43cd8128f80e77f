#include "server/quality/formats.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace kvkeep::quality {
namespace {

std::string LayersWith(KvFormat format, const Formats& formats) {
  std::vector<std::string> runs;
  for (size_t first = 0; first < formats.size(); ++first) {
    if (formats[first] != format) continue;
    size_t last = first;
    while (last + 1 < formats.size() && formats[last + 1] == format) ++last;
    runs.push_back(last == first ? fmt::to_string(first) : fmt::format("{}-{}", first, last));
    first = last;
  }
  return fmt::format("{} {}", std::ranges::count(formats, format) == 1 ? "layer" : "layers",
                     fmt::join(runs, ", "));
}

}  // namespace

Formats FormatsOf(const Layout& layout) {
  Formats formats;
  for (const LayerPlacement& layer : layout.layers()) formats.push_back(layer.shape.format);
  return formats;
}

std::string Describe(const Formats& formats) {
  Formats distinct;
  for (const KvFormat format : formats) {
    if (std::ranges::find(distinct, format) == distinct.end()) distinct.push_back(format);
  }
  if (distinct.size() == 1) return KvFormatName(distinct.front());
  std::vector<std::string> parts;
  for (const KvFormat format : distinct) {
    parts.push_back(fmt::format("{} in {}", KvFormatName(format), LayersWith(format, formats)));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

}  // namespace kvkeep::quality
