#include <nanobind/nanobind.h>

#include "native/bindings.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares it.
NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // An application may well exit with a cache in a cycle.
  kvkeep::python::BindLayout(module);
  kvkeep::python::BindPlan(module);
  kvkeep::python::BindCalibration(module);
  kvkeep::python::BindCache(module);
  kvkeep::python::BindChecksum(module);
}
