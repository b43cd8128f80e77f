#include "lib/plan/gpus.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <string>
#include <vector>

#include "lib/plan/loose_name.h"

namespace kvkeep::plan {
namespace {

constexpr auto kGpus = std::to_array<Gpu>({
    {"T4", 15'360, 320, 65, "t416gb"},
    {"L4", 23'034, 300, 121, "l424gb"},
    {"A10", 23'028, 600, 125, "a1024gb"},
    {"A10G", 23'028, 600, 70, ""},
    {"RTX 3090", 24'576, 936, 71, "3090"},
    {"RTX 4090", 24'564, 1008, 165, "4090"},
    {"RTX 5090", 32'607, 1792, 210, "5090"},
    {"A100-40", 40'960, 1555, 312, "a10040gb a10040g a100sxm440gb a100pcie40gb"},
    {"A40", 46'068, 696, 150, ""},
    {"L40S", 46'068, 864, 362, "l40s48gb"},
    {"RTX A6000", 49'140, 768, 155, "a6000"},
    {"A100", 81'920, 2039, 312, "a10080 a10080gb a10080g a100sxm a100sxm480gb a10080gbpcie"},
    {"H100", 81'559, 3350, 989, "h10080 h10080gb h10080g h100sxm h100sxm5 h10080gbhbm3"},
    {"H100 PCIe", 81'559, 2000, 756, ""},
    {"H100 NVL", 95'830, 3900, 835, ""},
    {"H20", 97'871, 4000, 148, ""},
    {"RTX PRO 6000", 97'887, 1597, 500,
     "pro6000 rtxpro600096gb rtxpro6000blackwell rtxpro6000blackwellserveredition"},
    {"H200", 143'771, 4800, 989, "h200141gb h200sxm"},
    {"B200", 183'359, 7700, 2250, "b200180gb"},
    {"MI300X", 196'592, 5300, 1307, ""},
    {"B300", 275'040, 7700, 2250, ""},
});

}  // namespace

std::span<const Gpu> Gpus() { return kGpus; }

Result<Gpu> FindGpu(std::string_view name) {
  std::string loose = LooseName(name);
  for (const std::string_view brand : {"nvidia", "geforce", "tesla", "amd", "instinct"}) {
    if (loose.starts_with(brand)) loose.erase(0, brand.size());
  }
  std::vector<std::string_view> names;
  for (const Gpu& gpu : kGpus) {
    const std::string words = fmt::format(" {} {} ", LooseName(gpu.name), gpu.other_names);
    if (!loose.empty() && words.find(" " + loose + " ") != std::string::npos) return gpu;
    names.push_back(gpu.name);
  }
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("--gpu {:?} is not known; give --gpu-memory, or one of {}", name,
                          fmt::join(names, ", ")),
              "gpu");
}

}  // namespace kvkeep::plan
