// Where commands write their results. A write that fails is an error.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

Status Print(std::string_view text);  // To standard output.

// Leaves the file as it was, or absent.
Status CheckWritable(const std::filesystem::path& path);

// The same for the value of --html, which may be empty, and must be none of the command's `inputs`.
Status CheckHtmlFile(const std::filesystem::path& path,
                     std::initializer_list<std::filesystem::path> inputs,
                     std::string_view inputs_name);

Status WriteOutput(const std::filesystem::path& path, std::string_view text);

}  // namespace kvkeep
