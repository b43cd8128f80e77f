// The product for Q4_K, Q5_K and Q6_K weights, whose blocks are of 256 columns.
#include "server/matmul/product_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product_k_quants.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/batch-inl.h"
#include "server/matmul/byte_panel-inl.h"

namespace kvkeep::kernels::HWY_NAMESPACE {

template void RunBatches<BytePanel<MinimumsSlab<4>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<BytePanel<MinimumsSlab<5>>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<BytePanel<SixBitSlab>>(const Product&, std::span<std::byte>, Team&);

}  // namespace kvkeep::kernels::HWY_NAMESPACE
