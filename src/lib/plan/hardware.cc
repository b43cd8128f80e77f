#include "lib/plan/hardware.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "lib/plan/footprint.h"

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

constexpr int64_t kMaxMemoryBytes = int64_t{1} << 46;

tl::unexpected<Error> BadOption(std::string message, const char* field) {
  return Fail(ErrorCode::kInvalidArgument, std::move(message), field);
}

Status CheckCombinations(const HardwareOptions& options) {
  if (!options.gpu.empty() + options.gpu_memory_bytes.has_value() +
          options.kv_cache_bytes.has_value() >
      1) {
    return BadOption("give only one of --gpu, --gpu-memory and --kv-cache-memory", "gpu");
  }
  if (options.gpu_memory_utilization && options.headroom) {
    return BadOption("give --gpu-memory-utilization or --headroom, not both", "headroom");
  }
  if (options.weight_bytes && !options.weight_dtype.empty()) {
    return BadOption("give --weights or --weight-dtype, not both", "weight_dtype");
  }
  if (options.kv_cache_bytes && (options.gpus > 1 || options.tensor_parallel_size > 1 ||
                                 options.gpu_memory_utilization || options.headroom)) {
    return BadOption("--kv-cache-memory is the whole pool, and takes no flags about cards",
                     "kv_cache_bytes");
  }
  return {};
}

Status CheckRanges(const HardwareOptions& options) {
  // No card is this small: the unit was left out.
  if (const int64_t bytes = options.gpu_memory_bytes.value_or(kMaxMemoryBytes);
      bytes < kBlockAlignmentBytes || bytes > kMaxMemoryBytes) {
    return BadOption("--gpu-memory must be a size with a unit, such as 80GiB, up to 64TiB",
                     "gpu_memory_bytes");
  }
  if (const int64_t bytes = options.kv_cache_bytes.value_or(kMaxMemoryBytes);
      bytes < kBlockAlignmentBytes || bytes > kMaxMemoryBytes) {
    return BadOption("--kv-cache-memory must be from 4KiB to 64TiB", "kv_cache_bytes");
  }
  if (const int64_t bytes = options.weight_bytes.value_or(0);
      bytes < 0 || (bytes > 0 && bytes < kBlockAlignmentBytes)) {
    return BadOption("--weights must be a size with a unit, such as 140GB", "weight_bytes");
  }
  if (const double share = options.gpu_memory_utilization.value_or(1); !(share > 0 && share <= 1)) {
    return BadOption("--gpu-memory-utilization must be above 0, and at most 1",
                     "gpu_memory_utilization");
  }
  if (const double share = options.headroom.value_or(0); !(share >= 0 && share < 1)) {
    return BadOption("--headroom must be a share from 0 to below 1, such as 0.1", "headroom");
  }
  if (std::min(options.gpus, options.tensor_parallel_size) < 0 ||
      std::max(options.gpus, options.tensor_parallel_size) > kMaxGpus) {
    return BadOption(fmt::format("the number of cards must be from 1 to {}", kMaxGpus), "gpus");
  }
  return {};
}

Status CheckSplit(const ModelSpec& model, int32_t gpus, int32_t cards) {
  if (gpus % cards != 0) {
    return BadOption(
        fmt::format("--gpus {} is no multiple of --tensor-parallel-size {}", gpus, cards), "gpus");
  }
  if (CanSplit(model, cards)) return {};
  std::vector<int32_t> sizes;
  for (int32_t size = 1; size <= PartsToSplit(model); ++size) {
    if (CanSplit(model, size)) sizes.push_back(size);
  }
  const std::string parts = model.layers.empty()
                                ? "state"
                                : fmt::format("{} heads and {} KV heads", model.query_heads,
                                              model.layers.front().kv_heads);
  return BadOption(
      fmt::format("the model's {} cannot be split over {} cards; --tensor-parallel-size may be {}, "
                  "and further cards are replicas",
                  parts, cards, fmt::join(sizes, ", ")),
      "tensor_parallel_size");
}

constexpr auto kWeightTypes = std::to_array<WeightType>({{"fp32", 32, "f32 float32"},
                                                         {"fp16", 16, "f16 float16 half"},
                                                         {"bf16", 16, "bfloat16"},
                                                         {"fp8", 8, ""},
                                                         {"int8", 8, ""},
                                                         {"fp4", 4, ""},
                                                         {"int4", 4, ""}});

bool IsAmongNames(const std::string& loose, std::string_view name, std::string_view other_names) {
  const std::string words = fmt::format(" {} {} ", LooseName(name), other_names);
  return !loose.empty() && words.find(" " + loose + " ") != std::string::npos;
}

// Absent for the model's own type.
Result<std::optional<WeightType>> WeightTypeOf(const HardwareOptions& options) {
  if (!options.has_weight_dtype()) return std::optional<WeightType>();
  for (const WeightType& type : kWeightTypes) {
    if (IsAmongNames(LooseName(options.weight_dtype), type.name, type.other_names)) {
      return std::optional(type);
    }
  }
  return BadOption(
      fmt::format("--weight-dtype {:?} is not auto, fp32, fp16, bf16, fp8, int8, fp4 or "
                  "int4; for another type, give --weights",
                  options.weight_dtype),
      "weight_dtype");
}

// `bits` is 0 for the model's own type.
Result<int64_t> WeightBytes(const ModelSpec& model, const HardwareOptions& options, int32_t bits) {
  if (options.weight_bytes) return *options.weight_bytes;
  if (bits == 0 && model.checkpoint_bytes) return *model.checkpoint_bytes;
  if (!model.weights) {
    return BadOption("give --weights: " + model.weights.error().message, "weight_bytes");
  }
  if (bits > 0) return model.weights->parameters * bits / 8;
  if (model.weights->bytes > 0) return model.weights->bytes;
  return BadOption(
      fmt::format("give --weights or --weight-dtype: {}", fmt::join(model.weight_notes, " ")),
      "weight_bytes");
}

}  // namespace

std::span<const Gpu> Gpus() { return kGpus; }

Result<Gpu> FindGpu(std::string_view name) {
  std::string loose = LooseName(name);
  for (const std::string_view brand : {"nvidia", "geforce", "tesla", "amd", "instinct"}) {
    if (loose.starts_with(brand)) loose.erase(0, brand.size());
  }
  std::vector<std::string_view> names;
  for (const Gpu& gpu : kGpus) {
    if (IsAmongNames(loose, gpu.name, gpu.other_names)) return gpu;
    names.push_back(gpu.name);
  }
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("--gpu {:?} is not known; give --gpu-memory, or one of {}", name,
                          fmt::join(names, ", ")),
              "gpu");
}

bool HardwareOptions::has_weight_dtype() const {
  return !weight_dtype.empty() && LooseName(weight_dtype) != "auto";
}

Result<Hardware> ResolveHardware(const ModelSpec& model, const HardwareOptions& options) {
  const int32_t cards =
      options.tensor_parallel_size > 0 ? options.tensor_parallel_size : std::max(options.gpus, 1);
  const int32_t gpus = options.gpus > 0 ? options.gpus : cards;
  const Result<std::optional<WeightType>> type =
      CheckCombinations(options)
          .and_then([&] { return CheckRanges(options); })
          .and_then([&] { return CheckSplit(model, gpus, cards); })
          .and_then([&] { return WeightTypeOf(options); });
  if (!type) return Fail(type.error());

  Hardware hardware{.card_bytes = options.gpu_memory_bytes.value_or(0),
                    .tensor_parallel_size = cards,
                    .replicas = gpus / cards,
                    .pool_bytes = options.kv_cache_bytes,
                    .weight_type = *type};
  if (!options.gpu.empty()) {
    const Result<Gpu> gpu = FindGpu(options.gpu);
    if (!gpu) return Fail(gpu.error());
    hardware.gpu = *gpu;
    hardware.card_bytes = gpu->memory_bytes();
  }
  const Result<int64_t> weight_bytes =
      WeightBytes(model, options, type->value_or(WeightType()).bits);
  // Weights of unknown size are an error only where they take memory from KV.
  if (weight_bytes) hardware.weight_bytes = *weight_bytes;
  if (hardware.card_bytes > 0) {
    if (!weight_bytes) return Fail(weight_bytes.error());
    hardware.pool_bytes = PoolBytes(options, hardware.card_bytes, *weight_bytes, cards);
  }
  return hardware;
}

int64_t PoolBytes(const HardwareOptions& options, int64_t card_bytes, int64_t weight_bytes,
                  int32_t cards) {
  const auto card = static_cast<double>(card_bytes);
  const double weights = static_cast<double>(weight_bytes) / cards;
  const double bytes =
      options.headroom
          ? (card - weights) * (1 - *options.headroom)
          : card * options.gpu_memory_utilization.value_or(kDefaultGpuMemoryUtilization) - weights;
  // To the nearest byte, so that the rounding of 0.9 does not cost an exact fit its last user.
  return std::max<int64_t>(std::llround(bytes), 0);
}

}  // namespace kvkeep::plan
