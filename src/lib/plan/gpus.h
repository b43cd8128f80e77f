// Common accelerator cards.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep::plan {

struct Gpu {
  std::string_view name;
  int64_t memory_mib = 0;  // As the driver reports it, which is often less than on the box.
  // Peak rates.
  double gigabytes_per_second = 0;  // Of its memory.
  double teraflops = 0;             // Of dense 16-bit products.
  std::string_view other_names;     // Parted by spaces, as LooseName gives them.

  int64_t memory_bytes() const { return memory_mib << 20; }
};

std::span<const Gpu> Gpus();

// Takes `H100`, `h100-sxm` and `NVIDIA H100 80GB HBM3` alike. An error lists the names.
Result<Gpu> FindGpu(std::string_view name);

}  // namespace kvkeep::plan
