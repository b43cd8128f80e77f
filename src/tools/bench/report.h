// Runs in words, tables and charts, for the terminal and for the page.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "tools/bench/run.h"
#include "tools/report/table.h"

namespace kvkeep::bench {

std::string RenderText(std::span<const Run> runs);

// Runs with no sweep share charts, and so do sweeps over one setting.
std::string RenderHtml(std::span<const Run> runs);

// Makes the labels differ, as "old" and "old (2)".
void NumberRepeatedLabels(std::span<Run> runs);

// The rest is what the two have in common.

// Such as "documents" or "concurrency".
std::string SweptName(const Run& run);

// Such as "concurrency 4" or "2 arrivals a second".
std::string DescribeLoad(const Run& run);
std::string DescribeWorkload(const Run& run);
std::string DescribeCliff(const Run& run);

// All that there is to say about one run.
std::vector<report::Table> RunTables(const Run& run);

// A row for each of `runs`, none of which is a sweep.
report::Table ComparisonTable(std::span<const Run* const> runs);

}  // namespace kvkeep::bench
