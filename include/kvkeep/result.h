// How kvkeep reports failure. Bad input and I/O faults are returned as values; a broken invariant
// aborts the process. Plain values; kvkeep reports no failure by an exception.
#pragma once

#include <string>
#include <tl/expected.hpp>
#include <utility>

namespace kvkeep {

enum class ErrorCode {
  kInvalidArgument,
  kContextLengthExceeded,
  kUnsupported,  // Well-formed, but kvkeep cannot do it.
  kOverloaded,   // A bounded queue is full; the same call may succeed later.
  kUnavailable,  // Something that the call needs is absent, too slow or shutting down.
  kIo,
  kInternal,
};

struct Error {
  ErrorCode code;
  std::string message;  // For people: names the cause.
  std::string field;    // The input at fault, if there is one.
};

template <typename T>
using Result = tl::expected<T, Error>;
using Status = Result<void>;

inline tl::unexpected<Error> Fail(Error error) { return tl::unexpected(std::move(error)); }

inline tl::unexpected<Error> Fail(ErrorCode code, std::string message, std::string field = {}) {
  return Fail(Error{code, std::move(message), std::move(field)});
}

}  // namespace kvkeep
