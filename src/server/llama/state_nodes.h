// How libllama's graphs use recurrent state, as patterns of nodes. Every architecture that kvkeep
// serves is made of these, whatever it calls its tensors:
//
//   a convolution   SSM_CONV(CONCAT(GET_ROWS(state), inputs), weights)
//   a scan          SSM_SCAN(state, ...) or GATED_DELTA_NET(..., GET_ROWS(state))
//
// A CPY takes the end of the CONCAT, or of the scan's result, back to the state.
#pragma once

#include <ggml.h>

#include <cstdint>

#include "kvkeep/result.h"

namespace kvkeep {

// libllama's own state, if `tensor` is a view of it or of a copy that GET_ROWS made. Else null.
const ggml_tensor* StateBehind(const ggml_tensor* tensor);

// Whether `node` only clears, fetches or stores libllama's own state.
inline bool MovesState(const ggml_tensor* node) { return StateBehind(node) != nullptr; }

// Whether `node` is a convolution's CONCAT.
inline bool JoinsState(const ggml_tensor* node) {
  return node->op == GGML_OP_CONCAT && StateBehind(node->src[0]) != nullptr;
}

inline bool IsScan(const ggml_tensor* node) {
  return node->op == GGML_OP_SSM_SCAN || node->op == GGML_OP_GATED_DELTA_NET;
}

inline bool IsRecurrence(const ggml_tensor* node) {
  return node->op == GGML_OP_SSM_CONV || IsScan(node);
}

// The state that a recurrence starts from.
const ggml_tensor* StateInput(const ggml_tensor* recurrence);

// How many floats at the start of a scan's result are its outputs. The new state follows them.
int64_t ScanOutputFloats(const ggml_tensor* scan);

// Fails if `node`, which is no view, uses state in any other way, or with operands that the kernels
// do not take.
Status CheckUseOfState(const ggml_tensor* node);

}  // namespace kvkeep
