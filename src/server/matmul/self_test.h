// A few milliseconds' check, for start-up, of the instruction set that the kernels run on here.
#pragma once

namespace kvkeep::kernels {

// Whether a long batch, which takes the widest tiles and several segments, gives the bits that its
// tokens give one at a time.
bool BatchesAgreeWithSingleTokens(bool quantised_kv, bool low_bit_weights);

}  // namespace kvkeep::kernels
