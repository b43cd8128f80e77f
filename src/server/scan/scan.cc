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

void Convolve(const Convolution& convolution, Worker worker) {
  HWY_DYNAMIC_DISPATCH(RunConvolution)(convolution, worker);
}

void Scan(const SelectiveScan& scan, Worker worker) {
  HWY_DYNAMIC_DISPATCH(RunSelectiveScan)(scan, worker);
}

void Scan(const DeltaRule& rule, Worker worker) {
  HWY_DYNAMIC_DISPATCH(RunDeltaRule)(rule, worker);
}

}  // namespace kvkeep::kernels
#endif
