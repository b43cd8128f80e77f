// llama.cpp's process-wide state: its back ends, its log and its failed assertions. Thread-safe.
#pragma once

#include <ggml-backend.h>

#include <functional>
#include <string>

#include "kvkeep/result.h"

namespace kvkeep {

// Sets llama.cpp up, once: its log is silent and it has no back end but the CPU's.
Status InitializeLlama();

// The address of a function of ggml's CPU back end, which may have been loaded at run time.
void* CpuBackendFunction(const char* name);
#define KVKEEP_GGML_CPU_FUNCTION(name) \
  reinterpret_cast<decltype(&(name))>(::kvkeep::CpuBackendFunction(#name))

// Names the build of ggml in use, and the CPU features that it was compiled for.
std::string GgmlBuild();

// Runs `call`, which returns whether it succeeded. A failure, an exception or a failed assertion
// becomes an error with `code` whose message is llama.cpp's own reason. `call` must not compute a
// graph: an assertion cannot be unwound out of ggml's threads.
Status CallLlama(ErrorCode code, const std::function<bool()>& call);

// The same for a `call` that computes a graph. Failed assertions abort the process.
Status ComputeWithLlama(const std::function<bool()>& call);

}  // namespace kvkeep
