// The product for Q4_0, Q5_0 and MXFP4 weights, whose blocks are of 32 columns.
#include "server/matmul/product_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product_low_bit.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/batch-inl.h"
#include "server/matmul/byte_panel-inl.h"

namespace kvkeep::kernels::HWY_NAMESPACE {

template void RunBatches<BytePanel<PlainSlab<4>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<BytePanel<PlainSlab<5>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<BytePanel<Fp4Slab>>(const Product&, std::span<std::byte>, Team&);

}  // namespace kvkeep::kernels::HWY_NAMESPACE
