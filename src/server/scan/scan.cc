#include "server/scan/scan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/scan/scan.cc"
#include <hwy/foreach_target.h>

#include "server/scan/convolution-inl.h"
#include "server/scan/delta_rule-inl.h"
#include "server/scan/selective_scan-inl.h"

#if HWY_ONCE
namespace kvkeep::kernels {

HWY_EXPORT(RunConvolution);
HWY_EXPORT(RunSelectiveScan);
HWY_EXPORT(RunDeltaRule);

void Convolve(const Convolution& convolution, Team& team) {
  HWY_DYNAMIC_DISPATCH(RunConvolution)(convolution, team);
}

void Scan(const SelectiveScan& scan, Team& team) {
  HWY_DYNAMIC_DISPATCH(RunSelectiveScan)(scan, team);
}

void Scan(const DeltaRule& rule, Team& team) { HWY_DYNAMIC_DISPATCH(RunDeltaRule)(rule, team); }

}  // namespace kvkeep::kernels
#endif
