// Remembers KV constants, in memory and under kvkeep's home folder, so that a model is calibrated
// once. A file that is damaged or cannot be written only costs a calibration. Not thread-safe.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "kvkeep/executor.h"
#include "kvkeep/result.h"

namespace kvkeep {

class CalibrationMemory {
 public:
  // The constants for the identity and arithmetic of `info`.
  Result<std::string> Get(const ModelInfo& info,
                          const std::function<Result<std::string>()>& calibrate);

 private:
  std::map<std::string, std::string> constants_;  // By the name of their file.
};

}  // namespace kvkeep
