#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <xxhash.h>

#include <cstdint>

#include "native/arguments.h"
#include "native/bindings.h"

namespace kvkeep::python {
namespace {

using HostBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// It keeps up with memory, which nothing in Python's own library does. It notices changes, and is
// no defence against somebody who crafts them.
nb::bytes ChecksumOf(const HostBytes& content) {
  XXH128_canonical_t checksum;
  {
    const nb::gil_scoped_release released;
    XXH128_canonicalFromHash(&checksum, XXH3_128bits(content.data(), content.size()));
  }
  return nb::bytes(&checksum, sizeof(checksum));
}

}  // namespace

void BindChecksum(nb::module_& module) { module.def("checksum", ChecksumOf); }

}  // namespace kvkeep::python
