#include "native/bindings.h"

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <cmath>
#include <optional>

#include "lib/base/units.h"

namespace kvkeep::python {
namespace {

constexpr double kMaxSeconds = 10.0 * 365 * 24 * 3600;

const char* ExceptionName(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return "InvalidArgumentError";
    case ErrorCode::kContextLengthExceeded:
      return "ContextLengthError";
    case ErrorCode::kUnsupported:
      return "UnsupportedError";
    case ErrorCode::kOverloaded:
      return "CacheFullError";
    case ErrorCode::kUnavailable:
      return "UnavailableError";
    case ErrorCode::kIo:
      return "StorageError";
    case ErrorCode::kInternal:
      break;
  }
  return "KvkeepError";
}

ElementType ElementTypeOf(nb::dlpack::dtype type, const char* name) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return type == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return ElementType::kFloat32;
  if (is(Code::Float, 16)) return ElementType::kFloat16;
  if (is(Code::Bfloat, 16)) return ElementType::kBFloat16;
  RaiseBadArgument(name, "must be of float32, float16 or bfloat16");
}

Location LocationOf(int32_t device_type, int32_t index, const char* name) {
  if (device_type == nb::device::cuda::value) return {Location::Kind::kCuda, index};
  if (device_type == nb::device::cpu::value || device_type == nb::device::cuda_host::value) {
    return {};
  }
  RaiseBadArgument(name, "must be on the CPU or a CUDA device");
}

template <typename Held>
Held Hold(nb::handle source, const char* name, const char* expected) {
  Held held;
  auto& array = held.array;
  if (source.is_none() || !nb::try_cast(source, array, /*convert=*/false)) {
    RaiseBadArgument(name, expected);
  }
  if (array.ndim() != 3) {
    RaiseBadArgument(name,
                     fmt::format("must have 3 axes, [rows, heads, dim], not {}", array.ndim()));
  }
  if (array.shape(2) > 1 && array.stride(2) != 1) {
    RaiseBadArgument(name, "must be contiguous along the last axis");
  }
  held.view = {.data = array.data(),
               .type = ElementTypeOf(array.dtype(), name),
               .rows = array.shape_ptr()[0],
               .heads = array.shape_ptr()[1],
               .dim = array.shape_ptr()[2],
               .row_stride = array.stride(0),
               .head_stride = array.stride(1),
               .location = LocationOf(array.device_type(), array.device_id(), name)};
  return held;
}

}  // namespace

void Raise(const Error& error) {
  const nb::object type = nb::module_::import_("kvkeep.errors").attr(ExceptionName(error.code));
  PyErr_SetObject(type.ptr(), Text(error.message).ptr());
  throw nb::python_error();
}

void RaiseBadArgument(const char* name, const std::string& fault) {
  Raise({ErrorCode::kInvalidArgument, fmt::format("{} {}", name, fault)});
}

nb::object Text(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "backslashreplace");
}

int64_t Argument::Bytes() const {
  if (nb::isinstance<nb::str>(value_)) {
    const Result<int64_t> bytes = ParseByteSize(String());
    if (!bytes) RaiseBadArgument(name_, "is not a size: " + bytes.error().message);
    return *bytes;
  }
  const auto bytes = Whole<int64_t>("a whole number of bytes, or text such as '2GiB'");
  if (bytes < 0) RaiseBadArgument(name_, "must not be negative");
  return bytes;
}

std::chrono::milliseconds Argument::Duration() const {
  const double seconds = Number();
  if (std::isnan(seconds) || seconds < 0 || seconds > kMaxSeconds) {
    RaiseBadArgument(name_, "must be from 0 to ten years");
  }
  return std::chrono::milliseconds(static_cast<int64_t>(std::ceil(1000 * seconds)));
}

KvFormat Argument::Format() const {
  const std::optional<KvFormat> format = ParseKvFormat(String());
  if (!format) RaiseBadArgument(name_, fmt::format("{:?} is not {}", String(), kKvFormatSyntax));
  return *format;
}

HeldInput HoldInput(nb::handle array, const char* name) {
  if (array.is_none()) return {};
  return Hold<HeldInput>(array, name, "must be an array that supports DLPack");
}

HeldOutput HoldOutput(nb::handle array, const char* name) {
  return Hold<HeldOutput>(array, name, "must be a writable array that supports DLPack");
}

}  // namespace kvkeep::python
