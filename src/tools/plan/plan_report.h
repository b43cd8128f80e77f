// A plan for a terminal, for a browser and for a program. Each ends with the servers' settings.
#pragma once

#include <string>

#include "lib/plan/plan.h"
#include "lib/plan/size_units.h"

namespace kvkeep::plan {

struct ReportOptions {
  std::string title;       // The model, as the user named it.
  std::string model_name;  // As a server would be told to load it.
  SizeUnits units = SizeUnits::kBinary;
};

std::string TextReport(const Plan& plan, const ReportOptions& options);

// Also draws users against context.
std::string HtmlReport(const Plan& plan, const ReportOptions& options);

std::string JsonReport(const Plan& plan, const ReportOptions& options);

}  // namespace kvkeep::plan
