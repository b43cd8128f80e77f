#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "kvkeep/calibration.h"
#include "kvkeep/layout.h"
#include "kvkeep/paged_step.h"
#include "native/bindings.h"

namespace kvkeep::python {
namespace {

LayerShape ShapeOf(const nb::dict& layer) {
  const Argument value_dim(layer, "value_dim");
  const Argument window(layer, "sliding_window");
  const Argument chunk(layer, "chunk_size");
  LayerShape shape{.kv_heads = Argument(layer, "kv_heads").Integer(),
                   .key_dim = Argument(layer, "key_dim").Integer(),
                   .value_in_key = Argument(layer, "value_in_key").Flag(),
                   .format = Argument(layer, "kv_cache_dtype").Format()};
  shape.value_dim = value_dim.given() ? value_dim.Integer() : shape.key_dim;
  if (window.given() && chunk.given()) RaiseBadArgument("sliding_window", "excludes chunk_size");
  if (window.given()) shape.span = {AttentionSpan::Kind::kSliding, window.Integer()};
  if (chunk.given()) shape.span = {AttentionSpan::Kind::kChunked, chunk.Integer()};
  return shape;
}

Layout MakeLayout(const std::vector<nb::dict>& layers, nb::handle block_size,
                  const nb::tuple& states) {
  std::vector<LayerShape> shapes;
  shapes.reserve(layers.size());
  for (const nb::dict& layer : layers) shapes.push_back(ShapeOf(layer));
  std::vector<int64_t> state_bytes;
  for (const nb::handle size : states) state_bytes.push_back(Argument(size, "state_bytes").Bytes());
  return OrRaise(Layout::Create(shapes, Argument(block_size, "block_size").Integer(), state_bytes));
}

int32_t TokenCount(nb::handle value, const char* name) {
  const int32_t tokens = Argument(value, name).Integer();
  if (tokens < 1 || tokens > kMaxSequenceTokens) RaiseBadArgument(name, "must be from 1 to 2^30");
  return tokens;
}

KvCalibration StartCalibration(const Layout& layout, const std::vector<nb::dict>& descriptions) {
  std::vector<Rope> ropes;
  ropes.reserve(descriptions.size());
  for (const nb::dict& rope : descriptions) {
    ropes.push_back({.frequencies = Argument(rope, "frequencies").Numbers(),
                     .first_channel = Argument(rope, "first_channel").Integer(),
                     .interleaved = Argument(rope, "interleaved").Flag()});
  }
  return OrRaise(KvCalibration::Create(layout, ropes));
}

// It keeps the GIL, since a calibration is not thread-safe.
void AddSamples(KvCalibration& calibration, const nb::dict& arguments) {
  const HeldInput queries = HoldInput(arguments["queries"], "queries");
  const HeldInput keys = HoldInput(arguments["keys"], "keys");
  const HeldInput values = HoldInput(arguments["values"], "values");
  OrRaise(calibration.Add(Argument(arguments, "layer").Integer(),
                          Argument(arguments, "first_position").Integer(), queries.view, keys.view,
                          values.view));
}

}  // namespace

void BindLayout(nb::module_& module) {
  module.def("make_layout", MakeLayout);
  nb::class_<Layout>(module, "Layout")
      .def("bytes_per_token",
           [](const Layout& layout) {
             int64_t bytes = 0;
             for (const LayerPlacement& layer : layout.layers()) {
               bytes += layer.shape.bytes_per_token();
             }
             return bytes;
           })
      .def("state_bytes",
           [](const Layout& layout) {
             nb::list sizes;
             for (const StatePlacement& state : layout.state_layers()) sizes.append(state.bytes);
             return sizes;
           })
      // Both are for a PagedCache, whose steps keep a second state.
      .def("peak_bytes",
           [](const Layout& layout, nb::handle tokens, nb::handle step_tokens) {
             return layout.StateBytes() + layout.PeakBytes(TokenCount(tokens, "tokens"),
                                                           TokenCount(step_tokens, "step_tokens"));
           })
      .def("longest_sequence", [](const Layout& layout, nb::handle size, nb::handle step_tokens) {
        return layout.LongestSequence(
            Argument(size, "kv_cache_bytes").Bytes() - layout.StateBytes(),
            TokenCount(step_tokens, "step_tokens"), kMaxSequenceTokens);
      });

  module.attr("CALIBRATION_TEXT") = Text(std::string(CalibrationText()));
  module.def("start_calibration", StartCalibration);
  nb::class_<KvCalibration>(module, "Calibration")
      .def("add", AddSamples)
      .def("finish", [](const KvCalibration& calibration) {
        const std::string constants = calibration.Finish();
        return nb::bytes(constants.data(), constants.size());
      });
}

}  // namespace kvkeep::python
