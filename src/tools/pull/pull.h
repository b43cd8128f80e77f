// From a model's name, as users type it, to a GGUF file on this machine.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

// `name` is a GGUF file, or else a folder or a hub repository (`owner/name`) that holds GGUF files
// or a safetensors checkpoint, with an optional `:TYPE`. All but the first need Python, and show
// progress on standard error. Downloads and conversions are kept under HomeDirectory(). A
// repository's model stays at the revision that it had the last time. Blocks.
//
// The path is absolute. Do not resolve its links: the parts of a split model are found by name.
Result<std::filesystem::path> PullModel(const std::string& name);

// The same, but it first moves a repository's model to the newest revision.
Result<std::filesystem::path> UpdateModel(const std::string& name);

// Fetches only what describes a repository's model, and no weights, for plan::ReadConfig.
Result<std::filesystem::path> PullConfig(const std::string& name);

// A table of the models that have been pulled, for a terminal.
Result<std::string> ListModels();

// Takes names or IDs from that table, and returns lines that say what became of each. Deletes only
// what is under HomeDirectory(), and nothing if a name fits no model or several.
Result<std::string> RemoveModels(const std::vector<std::string>& names);

// Whether the file can be read, and begins as a GGUF file does.
bool HasGgufMagic(const std::filesystem::path& path);

}  // namespace kvkeep
