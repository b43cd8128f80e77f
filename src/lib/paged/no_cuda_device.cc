#include "lib/paged/page_device.h"

namespace kvkeep {

Result<std::unique_ptr<PageDevice>> OpenCudaDevice(const Layout& /*layout*/,
                                                   const PagedCacheOptions& /*options*/,
                                                   const kernels::KvTransforms& /*transforms*/,
                                                   int32_t /*max_tokens*/) {
  return Fail(ErrorCode::kUnsupported,
              "this build of kvkeep has no CUDA support: build it again with nvcc on the PATH",
              "location");
}

}  // namespace kvkeep
