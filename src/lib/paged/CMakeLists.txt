# Apart, so that tests can link the emulated GPU in its place.
if(KVKEEP_HAS_CUDA)
  kvkeep_library(cuda_device SOURCES cuda_device.cc PRIVATE kvkeep_cuda)
else()
  kvkeep_library(cuda_device SOURCES no_cuda_device.cc)
endif()
target_link_libraries(kvkeep_cuda_device PRIVATE kvkeep_attention kvkeep_store)

kvkeep_library(paged
  SOURCES core.cc cpu_device.cc kv_calibration.cc open_step.cc paged_cache.cc tensors.cc
  PUBLIC kvkeep_manager
  PRIVATE kvkeep_attention kvkeep_cuda_device)
