// One self-contained HTML page, with no scripts and no outside assets. All strings are plain text.
// Not thread-safe.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "tools/report/chart.h"
#include "tools/report/table.h"

namespace kvkeep::report {

class Page {
 public:
  explicit Page(std::string_view title) : title_(title) {}

  void AddHeading(std::string_view text);
  void AddParagraph(std::string_view text);
  void AddTable(const Table& table);
  void AddTables(std::span<const TitledTable> tables);  // Each under a heading.

  // Side by side, as far as they fit.
  void AddCharts(std::span<const LineChart> charts);
  void AddCharts(std::span<const BarChart> charts);

  std::string Render() const;

 private:
  std::string title_;
  std::string body_;
};

}  // namespace kvkeep::report
