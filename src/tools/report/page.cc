#include "tools/report/page.h"

#include <fmt/format.h>

#include "tools/report/text.h"

namespace kvkeep::report {
namespace {

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --paper: #fff; --ink: #1c2128; --soft: #57606a; --rule: #dfe3e8; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14171c; --ink: #e6e9ee; --soft: #a0a9b4; --rule: #323841; }
}
body { font: 14px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1140px; margin: 0 auto; padding: 16px 20px 48px; }
h1 { font-size: 24px; margin: 12px 0 4px; }
h2 { font-size: 18px; margin: 32px 0 8px; }
h2, p, li, .prose td + td { overflow-wrap: anywhere; }
p { color: var(--soft); margin: 8px 0; }
.table { overflow-x: auto; margin: 12px 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 10px; text-align: left; border-bottom: 1px solid var(--rule); }
th { font-size: 12px; vertical-align: bottom; }
caption { caption-side: bottom; text-align: left; font-size: 12px; padding: 4px 10px; }
th, caption, .prose td:first-child { color: var(--soft); }
.numeric :is(th, td) + * { text-align: right; }
.numeric td + td, .prose td:first-child { white-space: nowrap; }
.charts { display: grid; gap: 16px; margin: 16px 0;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--width)), 1fr)); }
.lines { --width: 440px; }
.bars { --width: 300px; }
figure { margin: 0; padding: 12px 14px; border: 1px solid var(--rule); border-radius: 8px; }
figcaption { font-weight: 600; margin-bottom: 8px; }
figure > svg { display: block; width: 100%; }
text { font-size: 12px; fill: var(--soft); }
.grid { stroke: var(--rule); }
.series polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
.series circle { fill: currentColor; stroke: currentColor; stroke-width: 1.2; }
.series rect, .marker text { fill: currentColor; }
.secondary polyline { stroke-dasharray: 5 4; stroke-width: 1.5; }
.secondary circle { fill: var(--paper); }
.marker path { stroke: currentColor; stroke-dasharray: 2 3; }
.marker text { paint-order: stroke; stroke: var(--paper); stroke-width: 3; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; list-style: none; margin: 6px 0 0;
  padding: 0; font-size: 12px; }
.legend svg { width: 24px; height: 12px; margin-right: 6px; vertical-align: -1px; }
.c0 { color: #2b7bd6; } .c1 { color: #e06c14; } .c2 { color: #129e74; } .c3 { color: #c2559f; }
.c4 { color: #8468dc; } .c5 { color: #b39310; } .c6 { color: #dc4450; } .c7 { color: #78848f; }
)";

template <typename Chart>
std::string Grid(std::string_view kind, std::span<const Chart> charts) {
  std::string html = fmt::format("<div class='charts {}'>\n", kind);
  for (const Chart& chart : charts) html += RenderHtml(chart);
  return html + "</div>\n";
}

}  // namespace

void Page::AddHeading(std::string_view text) {
  body_ += fmt::format("<h2>{}</h2>\n", Escape(text));
}

void Page::AddParagraph(std::string_view text) {
  body_ += fmt::format("<p>{}</p>\n", Escape(text));
}

void Page::AddTable(const Table& table) { body_ += RenderHtml(table); }

void Page::AddTables(std::span<const TitledTable> tables) {
  for (const auto& [title, table] : tables) {
    AddHeading(title);
    AddTable(table);
  }
}

void Page::AddCharts(std::span<const LineChart> charts) { body_ += Grid("lines", charts); }

void Page::AddCharts(std::span<const BarChart> charts) { body_ += Grid("bars", charts); }

// The policy is a second defence: if a string did get in as markup, it could load and run nothing.
std::string Page::Render() const {
  return fmt::format(R"(<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{0}</title>
<style>{1}</style>
</head>
<body>
<h1>{0}</h1>
{2}</body>
</html>
)",
                     Escape(title_), kStyle, body_);
}

}  // namespace kvkeep::report
