// How a checkpoint stores each matrix, from what ModelOpt, compressed-tensors, FP8, MXFP4, AWQ,
// GPTQ, AutoRound, bitsandbytes, Quark and MLX write in a config.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "lib/json/json.h"
#include "lib/plan/matrices.h"
#include "lib/plan/module_patterns.h"

namespace kvkeep::plan {

// The default is an unquantised matrix, which servers load at 16 bits even if it is stored at 32.
struct WeightFormat {
  std::string name = "16 bits";
  double bits = 16;
  // A tile of weights shares `tile_bits` of scale and zero point. A side of 0 is the matrix's.
  double tile_bits = 0;
  int64_t tile_outputs = 0;
  int64_t tile_inputs = 0;
  double input_bits = 0;  // For each input, such as the group that GPTQ has moved it to.

  double Bytes(double outputs, double inputs) const;
};

// One method's choices. The first pattern that names a matrix decides, and then its role.
struct QuantisationScheme {
  ModulePatterns patterns;
  // For each pattern. Absent where the method leaves the modules alone.
  std::vector<std::optional<WeightFormat>> formats;
  std::map<MatrixRole, WeightFormat> by_role;
};

struct Quantisation {
  // Empty for an unquantised model. What the first leaves alone is as the next has it, which is how
  // a checkpoint describes itself that was made from a quantised one.
  std::vector<QuantisationScheme> schemes;
  std::vector<std::string> notes;  // What had to be assumed.
};

// `config` is all of config.json. `side_file` is null, or what an exporter wrote beside it, such as
// hf_quant_config.json, which counts if the config has nothing that can be used.
Result<Quantisation> ReadQuantisation(const Json& config, const Json& side_file);

bool IsQuantised(const Json& config, const Json& side_file);

// The type that the checkpoint was calibrated to keep its KV in, such as "fp8". Empty if none.
std::string StatedKvType(const Json& config, const Json& side_file);

}  // namespace kvkeep::plan
