#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <string>
#include <vector>

#include "lib/plan/config.h"
#include "lib/plan/known_models.h"
#include "lib/plan/plan.h"
#include "lib/plan/plan_json.h"
#include "native/bindings.h"

namespace kvkeep::python {
namespace {

plan::ModelSpec FindModel(const std::filesystem::path& name) {
  std::error_code ignored;  // Reading reports it.
  const plan::KnownModel* known = plan::FindKnownModel(name.native());
  if (known != nullptr && !std::filesystem::exists(name, ignored)) return plan::SpecOf(*known);
  return WithoutGil([&] { return plan::ReadConfig(name); });
}

// Index keys follow the attention layers, as layers of their own.
Result<std::vector<LayerShape>> StoredShapes(const plan::ModelSpec& model) {
  std::vector<LayerShape> shapes = model.layers;
  for (const plan::SideCache& cache : model.side_caches) {
    if (cache.tokens > 1) {
      return Fail(ErrorCode::kUnsupported,
                  "The model compresses its KV, which can be planned but not stored in blocks.");
    }
    shapes.push_back(cache.shape());
  }
  return shapes;
}

nb::list LayersOf(const plan::ModelSpec& model) {
  nb::list layers;
  for (const LayerShape& shape : OrRaise(StoredShapes(model))) {
    nb::dict layer;
    layer["kv_heads"] = shape.kv_heads;
    layer["key_dim"] = shape.key_dim;
    layer["value_dim"] = shape.value_dim;
    layer["value_in_key"] = shape.value_in_key;
    if (shape.span.kind != AttentionSpan::Kind::kFull) {
      const bool slides = shape.span.kind == AttentionSpan::Kind::kSliding;
      layer[slides ? "sliding_window" : "chunk_size"] = shape.span.tokens;
    }
    layers.append(layer);
  }
  return layers;
}

std::string PlanJson(const plan::ModelSpec& model, const nb::dict& arguments) {
  const auto read = [&](const char* name, auto convert, auto& option) {
    if (const Argument argument(arguments, name); argument.given()) option = (argument.*convert)();
  };
  plan::PlanOptions options;
  read("context", &Argument::Integer, options.context_tokens);
  read("users", &Argument::Integer, options.users);
  read("shared_prefix", &Argument::Integer, options.shared_prefix_tokens);
  if (const Argument dtype(arguments, "kv_cache_dtype"); dtype.given()) {
    const std::optional<KvFormat> format = plan::ParsePlannedFormat(dtype.String());
    options.format = format ? *format : dtype.Format();  // That raises the usual error.
  }
  read("block_size", &Argument::Integer, options.block_tokens);
  read("max_num_batched_tokens", &Argument::Integer, options.step_tokens);
  read("admission_watermark", &Argument::Number, options.watermark);
  read("ram_cache", &Argument::Bytes, options.ram_cache_bytes);
  read("disk_cache_size", &Argument::Bytes, options.disk_cache_bytes);
  read("ram_bandwidth", &Argument::Bytes, options.rates.ram);
  read("cipher_bandwidth", &Argument::Bytes, options.rates.cipher);
  read("disk_bandwidth", &Argument::Bytes, options.rates.disk);
  plan::HardwareOptions& hardware = options.hardware;
  read("gpu", &Argument::String, hardware.gpu);
  read("gpu_memory", &Argument::Bytes, hardware.gpu_memory_bytes);
  read("kv_cache_memory", &Argument::Bytes, hardware.kv_cache_bytes);
  read("gpus", &Argument::Integer, hardware.gpus);
  read("tensor_parallel_size", &Argument::Integer, hardware.tensor_parallel_size);
  read("gpu_memory_utilization", &Argument::Number, hardware.gpu_memory_utilization);
  read("headroom", &Argument::Number, hardware.headroom);
  read("weights", &Argument::Bytes, hardware.weight_bytes);
  read("weight_dtype", &Argument::String, hardware.weight_dtype);
  return WithoutGil([&] { return plan::MakePlan(model, options).map(plan::ToJsonText); });
}

}  // namespace

void BindPlan(nb::module_& module) {
  module.def("find_model", FindModel);
  module.def("parse_config", [](const std::string& text) {
    return WithoutGil([&] { return plan::ParseConfig(text); });
  });
  nb::class_<plan::ModelSpec>(module, "ModelSpec")
      .def("layers", LayersOf)
      .def_ro("state_bytes", &plan::ModelSpec::state_bytes)
      .def("plan", PlanJson);
}

}  // namespace kvkeep::python
