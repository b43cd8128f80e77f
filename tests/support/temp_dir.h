// A folder that lasts as long as this object.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "lib/base/check.h"

namespace kvkeep {

class TempDir {
 public:
  TempDir() {
    std::string name = std::filesystem::temp_directory_path() / "kvkeep-test-XXXXXX";
    KVKEEP_CHECK(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace kvkeep
