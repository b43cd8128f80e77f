#include "lib/attention/numerics.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lib/attention/numerics.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

namespace kvkeep::kernels {
namespace HWY_NAMESPACE {

int64_t Target() { return HWY_TARGET; }

}  // namespace HWY_NAMESPACE

#if HWY_ONCE
HWY_EXPORT(Target);

std::string_view TargetName() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(Target)()); }

std::vector<std::string_view> TargetNames() {
  std::vector<std::string_view> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

void UseTarget(std::string_view name) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (name == hwy::TargetName(target)) hwy::DisableTargets(~target);
  }
}
#endif

}  // namespace kvkeep::kernels
