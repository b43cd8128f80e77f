// A plan for a terminal, for a browser and for a program. Each ends with the servers' settings.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/plan/plan.h"

namespace kvkeep::plan {

// A report gives all its sizes in GiB and their kin, or all in GB and theirs.
enum class SizeUnits { kBinary, kDecimal };

struct ServerSettings {
  std::string id;  // "kvkeep", "vllm", "tensorrt_llm" or "nim".
  std::string title;
  std::vector<std::string> lines;  // For a shell. Remarks begin with '#'.
};

// What puts a plan into effect, on one replica of each kind of server.
// `model_name` is what a server would be told to load.
std::vector<ServerSettings> SettingsFor(const Plan& plan, std::string_view model_name,
                                        SizeUnits units);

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
