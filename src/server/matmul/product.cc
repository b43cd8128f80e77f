#include "server/matmul/product.h"

#include "server/matmul/panel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// A kernel takes seconds to compile for every instruction set, so these are only declared here. The
// files product_*.cc instantiate a few each.
template <typename T>
class FloatPanel;
template <typename Slab>
class QuantPanel;
template <typename Panel>
void RunBatches(const Product& product, std::span<std::byte> bytes, Team& team);

namespace {

void RunProduct(const Product& product, std::span<std::byte> scratch, Team& team) {
  switch (product.weights.shape.format) {
    case WeightFormat::kF32:
      return RunBatches<FloatPanel<float>>(product, scratch, team);
    case WeightFormat::kF16:
      return RunBatches<FloatPanel<hwy::float16_t>>(product, scratch, team);
    case WeightFormat::kBF16:
      return RunBatches<FloatPanel<hwy::bfloat16_t>>(product, scratch, team);
    case WeightFormat::kQ8_0:
      return RunBatches<QuantPanel<Q8Slab>>(product, scratch, team);
    case WeightFormat::kQ4_0:
      return RunBatches<QuantPanel<PlainSlab<4>>>(product, scratch, team);
    case WeightFormat::kQ5_0:
      return RunBatches<QuantPanel<PlainSlab<5>>>(product, scratch, team);
    case WeightFormat::kMxfp4:
      return RunBatches<QuantPanel<Fp4Slab>>(product, scratch, team);
    case WeightFormat::kQ4_K:
      return RunBatches<QuantPanel<MinimumsSlab<4>>>(product, scratch, team);
    case WeightFormat::kQ5_K:
      return RunBatches<QuantPanel<MinimumsSlab<5>>>(product, scratch, team);
    case WeightFormat::kQ6_K:
      return RunBatches<QuantPanel<SixBitSlab>>(product, scratch, team);
  }
}

}  // namespace
}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvkeep::kernels {

HWY_EXPORT(RunProduct);

void Multiply(const Product& product, std::span<std::byte> scratch, Team& team) {
  HWY_DYNAMIC_DISPATCH(RunProduct)(product, scratch, team);
}

}  // namespace kvkeep::kernels
#endif
