// The compiler's IEEE 16-bit float, for storage and casts.
#pragma once

namespace kvkeep {

#ifdef __aarch64__
using Float16 = __fp16;  // g++ 12 has no _Float16 there.
#else
using Float16 = _Float16;
#endif

}  // namespace kvkeep
