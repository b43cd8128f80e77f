#include "tools/report/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "tools/report/text.h"

namespace kvkeep::report {
namespace {

std::string HtmlRow(const std::vector<std::string>& cells, std::string_view tag) {
  std::string html = "<tr>";
  for (const std::string& cell : cells) html += fmt::format("<{0}>{1}</{0}>", tag, Escape(cell));
  return html + "</tr>\n";
}

}  // namespace

std::string RenderText(const Table& table) {
  std::vector<std::vector<std::string>> lines = table.rows;
  if (!table.header.empty()) lines.insert(lines.begin(), table.header);
  std::vector<size_t> widths;
  for (const auto& cells : lines) {
    widths.resize(std::max(widths.size(), cells.size()));
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], cells[i].size());
  }
  std::string text;
  for (const auto& cells : lines) {
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::string cell = Printable(cells[i]);
      text += table.is_numeric && i > 0 ? fmt::format("{:>{}}  ", cell, widths[i])
                                        : fmt::format("{:<{}}  ", cell, widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return table.note.empty() ? text : text + Printable(table.note) + '\n';
}

std::string RenderText(std::span<const TitledTable> tables) {
  std::string text;
  for (const auto& [title, table] : tables)
    text += fmt::format("\n{}\n{}", title, RenderText(table));
  return text;
}

std::string RenderHtml(const Table& table) {
  std::string html = fmt::format("<div class='table'><table class='{}'>\n",
                                 table.is_numeric ? "numeric" : "prose");
  if (!table.note.empty()) html += fmt::format("<caption>{}</caption>\n", Escape(table.note));
  if (!table.header.empty()) html += HtmlRow(table.header, "th");
  for (const auto& cells : table.rows) html += HtmlRow(cells, "td");
  return html + "</table></div>\n";
}

}  // namespace kvkeep::report
