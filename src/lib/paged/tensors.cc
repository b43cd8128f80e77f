#include "lib/paged/tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "lib/base/float16.h"

namespace kvkeep {
namespace {

std::string LocationName(Location location) {
  return location.kind == Location::Kind::kCpu ? "cpu" : fmt::format("cuda:{}", location.index);
}

Status BadTensor(const char* name, const std::string& fault) {
  return Fail(ErrorCode::kInvalidArgument, fmt::format("{} {}", name, fault), name);
}

template <typename Void>
Status CheckTensor(const char* name, const BasicTensor<Void>& tensor, const TensorRules& rules,
                   int64_t heads, int64_t dim) {
  if (tensor.rows != rules.rows || tensor.heads != heads || tensor.dim != dim) {
    return BadTensor(
        name, fmt::format("must be [rows, heads, dim] = [{}, {}, {}], not [{}, {}, {}]", rules.rows,
                          heads, dim, tensor.rows, tensor.heads, tensor.dim));
  }
  if (tensor.location != rules.location) {
    return BadTensor(
        name, fmt::format("must be on {}, as the cache is, not on {}", LocationName(rules.location),
                          LocationName(tensor.location)));
  }
  if (tensor.data == nullptr ||
      reinterpret_cast<uintptr_t>(tensor.data) % ElementBytes(tensor.type) != 0) {
    return BadTensor(name, "must have data, aligned to the size of an element");
  }
  if (tensor.row_stride < 0 || tensor.head_stride < 0) {
    return BadTensor(name, "must not have negative strides");
  }
  return {};
}

// The address of its first byte, and of the one after its last.
template <typename Void>
std::pair<uintptr_t, uintptr_t> Extent(const BasicTensor<Void>& tensor) {
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  const int64_t elements =
      (tensor.rows - 1) * tensor.row_stride + (tensor.heads - 1) * tensor.head_stride + tensor.dim;
  return {start, start + elements * ElementBytes(tensor.type)};
}

// Whether rows nest within heads, or heads within rows, so that no two elements are one.
bool IsDistinct(const OutputTensor& tensor) {
  std::pair inner{tensor.head_stride, tensor.heads};
  std::pair outer{tensor.row_stride, tensor.rows};
  if (outer < inner) std::swap(inner, outer);
  int64_t covered = tensor.dim;
  for (const auto& [stride, count] : {inner, outer}) {
    if (count > 1 && stride < covered) return false;
    covered += (count - 1) * stride;
  }
  return true;
}

Status CheckAttendOptions(const AttendOptions& options, int64_t heads) {
  if (!std::isfinite(options.scale.value_or(1))) return BadTensor("scale", "must be finite");
  for (const auto& [name, value] :
       {std::pair{"soft_cap", options.soft_cap}, {"max_alibi_bias", options.max_alibi_bias}}) {
    if (!std::isfinite(value) || value < 0) return BadTensor(name, "must be finite, and 0 or more");
  }
  if (!options.sinks.empty() &&
      (std::ssize(options.sinks) != heads ||
       !std::ranges::all_of(options.sinks, [](float sink) { return std::isfinite(sink); }))) {
    return BadTensor("sinks", fmt::format("must be {} finite numbers, one for each head", heads));
  }
  return {};
}

float Widen(uint16_t bits, ElementType type) {
  if (type == ElementType::kFloat16) return static_cast<float>(std::bit_cast<Float16>(bits));
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// To the nearest, and a tie to the even one.
uint16_t Narrow(float value, ElementType type) {
  if (type == ElementType::kFloat16) return std::bit_cast<uint16_t>(static_cast<Float16>(value));
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

// Calls `visit` with each element's offset in the tensor, and its index in a dense copy.
template <typename Void, typename Visit>
void ForEachElement(const BasicTensor<Void>& tensor, const Visit& visit) {
  int64_t index = 0;
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t head = 0; head < tensor.heads; ++head) {
      const int64_t start = row * tensor.row_stride + head * tensor.head_stride;
      for (int64_t i = 0; i < tensor.dim; ++i) visit(start + i, index++);
    }
  }
}

Status CheckIndex(const char* name, int32_t index, int64_t count, const char* kind) {
  if (index >= 0 && index < count) return {};
  if (count == 0) {
    return BadTensor(name,
                     fmt::format("{} does not exist: the layout has no {} layer", index, kind));
  }
  return BadTensor(name, fmt::format("must be from 0 to {}, not {}", count - 1, index));
}

}  // namespace

Status CheckLayer(const Layout& layout, int32_t layer) {
  return CheckIndex("layer", layer, std::ssize(layout.layers()), "attention");
}

Status CheckStateLayer(const Layout& layout, int32_t state_layer) {
  return CheckIndex("state_layer", state_layer, std::ssize(layout.state_layers()), "recurrent");
}

Status CheckAppend(const TensorRules& rules, const InputTensor& keys, const InputTensor& values) {
  const LayerShape& layer = rules.layer;
  return CheckTensor("keys", keys, rules, layer.kv_heads, layer.key_dim).and_then([&] {
    if (!layer.value_in_key) {
      return CheckTensor("values", values, rules, layer.kv_heads, layer.value_dim);
    }
    return values.data == nullptr ? Status()
                                  : BadTensor("values", "must be left out: they are in the keys");
  });
}

Status CheckQueries(const TensorRules& rules, const InputTensor& queries) {
  const LayerShape& layer = rules.layer;
  const int64_t heads = queries.heads;
  if (heads <= 0 || heads % layer.kv_heads != 0) {
    return BadTensor("queries",
                     fmt::format("must be [rows, heads, dim] with a multiple of {} heads, not {}",
                                 layer.kv_heads, heads));
  }
  if (heads > std::numeric_limits<int32_t>::max() / rules.rows) {
    return BadTensor("queries", "must have fewer than 2^31 rows times heads");
  }
  return CheckTensor("queries", queries, rules, heads, layer.key_dim);
}

Status CheckAttend(const TensorRules& rules, const InputTensor& queries,
                   const OutputTensor& outputs, const AttendOptions& options) {
  for (const Status& status :
       {CheckQueries(rules, queries),
        CheckTensor("outputs", outputs, rules, queries.heads, rules.layer.value_dim),
        CheckAttendOptions(options, queries.heads)}) {
    if (!status) return status;
  }
  if (!IsDistinct(outputs)) return BadTensor("outputs", "must not overlap themselves");
  const auto [queries_start, queries_end] = Extent(queries);
  const auto [outputs_start, outputs_end] = Extent(outputs);
  if (queries_start < outputs_end && outputs_start < queries_end) {
    return BadTensor("outputs", "must not overlap the queries");
  }
  return {};
}

kernels::HeadsView<const float> ReadAsFloats(const InputTensor& tensor,
                                             std::vector<float>& buffer) {
  if (tensor.type == ElementType::kFloat32) {
    return {static_cast<const float*>(tensor.data), tensor.row_stride, tensor.head_stride};
  }
  buffer.resize(tensor.rows * tensor.heads * tensor.dim);
  const auto* elements = static_cast<const uint16_t*>(tensor.data);
  ForEachElement(tensor, [&](int64_t offset, int64_t index) {
    buffer[index] = Widen(elements[offset], tensor.type);
  });
  return {buffer.data(), tensor.heads * tensor.dim, tensor.dim};
}

kernels::HeadsView<float> FloatsFor(const OutputTensor& tensor, std::vector<float>& buffer) {
  if (tensor.type == ElementType::kFloat32) {
    return {static_cast<float*>(tensor.data), tensor.row_stride, tensor.head_stride};
  }
  buffer.resize(tensor.rows * tensor.heads * tensor.dim);
  return {buffer.data(), tensor.heads * tensor.dim, tensor.dim};
}

void RoundInto(const OutputTensor& tensor, const std::vector<float>& buffer) {
  if (tensor.type == ElementType::kFloat32) return;
  auto* elements = static_cast<uint16_t*>(tensor.data);
  ForEachElement(tensor, [&](int64_t offset, int64_t index) {
    elements[offset] = Narrow(buffer[index], tensor.type);
  });
}

}  // namespace kvkeep
