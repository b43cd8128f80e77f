#include "native/arguments.h"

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

}  // namespace kvkeep::python
