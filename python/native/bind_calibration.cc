#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "kvkeep/calibration.h"
#include "native/arguments.h"
#include "native/bindings.h"
#include "native/tensors.h"

namespace kvkeep::python {
namespace {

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

void BindCalibration(nb::module_& module) {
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
