// The parts of kvkeep._native. python/kvkeep/_native.pyi declares what they define. Options arrive
// as dicts, and records leave as dicts, so that their types and documentation stay in Python.
#pragma once

#include <nanobind/nanobind.h>

namespace kvkeep::python {

void BindLayout(nanobind::module_& module);
void BindPlan(nanobind::module_& module);
void BindCalibration(nanobind::module_& module);
void BindCache(nanobind::module_& module);
void BindChecksum(nanobind::module_& module);

}  // namespace kvkeep::python
