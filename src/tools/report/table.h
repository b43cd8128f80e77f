// A table of plain text, for a terminal or a page.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace kvkeep::report {

struct Table {
  std::vector<std::string> header;             // May be empty.
  std::vector<std::vector<std::string>> rows;  // All as long as the header, or as each other.
  bool is_numeric = true;                      // Aligns all columns but the first to the right.
  std::string note;                            // Shown below, if there is one.
};

struct TitledTable {
  std::string title;
  Table table;
};

std::string RenderText(const Table& table);
std::string RenderText(std::span<const TitledTable> tables);  // A blank line before each.
std::string RenderHtml(const Table& table);

}  // namespace kvkeep::report
