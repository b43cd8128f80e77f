#include "machine_limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "machine_limits.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

uint32_t Read(std::span<const std::byte> bytes) {
  constexpr size_t kStreams = 4;  // One stream alone leaves a core short of its bandwidth.
  const hn::ScalableTag<uint32_t> tag;
  const auto* words = reinterpret_cast<const uint32_t*>(bytes.data());
  const size_t length = bytes.size() / sizeof(uint32_t) / kStreams;
  auto sum = hn::Zero(tag);
  for (size_t i = 0; i < length; i += hn::Lanes(tag)) {
    HWY_UNROLL(4)
    for (size_t s = 0; s < kStreams; ++s) sum = hn::Add(sum, hn::Load(tag, words + s * length + i));
  }
  return hn::ReduceSum(tag, sum);
}

int64_t Spin(int64_t rounds) {
  constexpr int kChains = HWY_REGISTERS * 3 / 4;
  const hn::ScalableTag<float> tag;
  volatile float opaque = 0.5F;
  const auto half = hn::Set(tag, opaque);
  hn::Vec<decltype(tag)> chains[kChains];
  HWY_UNROLL(24)
  for (auto& chain : chains) chain = hn::Set(tag, opaque);
  for (int64_t round = 0; round < rounds; ++round) {
    HWY_UNROLL(24)
    for (auto& chain : chains) chain = hn::MulAdd(chain, half, half);
  }
  HWY_UNROLL(24)
  for (auto& chain : chains) opaque = hn::ReduceSum(tag, chain);
  return rounds * kChains * hn::Lanes(tag) * 2;
}

}  // namespace
}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvkeep::kernels {

HWY_EXPORT(Read);
HWY_EXPORT(Spin);

uint32_t ReadAll(std::span<const std::byte> bytes) { return HWY_DYNAMIC_DISPATCH(Read)(bytes); }

int64_t SpinMultiplyAdds(int64_t rounds) { return HWY_DYNAMIC_DISPATCH(Spin)(rounds); }

}  // namespace kvkeep::kernels
#endif
