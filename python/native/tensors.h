// Views of Python's arrays, where they lie. Making and destroying one needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "kvkeep/tensor.h"

namespace kvkeep::python {

template <typename View, typename Array>
struct HeldTensor {
  View view;
  Array array;  // Keeps the memory.
};

using HeldInput = HeldTensor<InputTensor, nanobind::ndarray<nanobind::ro>>;
using HeldOutput = HeldTensor<OutputTensor, nanobind::ndarray<>>;

// These raise an error that begins with `name`. None is an empty input.
HeldInput HoldInput(nanobind::handle array, const char* name);
HeldOutput HoldOutput(nanobind::handle array, const char* name);

}  // namespace kvkeep::python
