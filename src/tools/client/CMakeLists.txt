find_package(CURL REQUIRED)

kvkeep_library(client
  PUBLIC kvkeep_base kvkeep_tls
  PRIVATE CURL::libcurl)
# In a batch, GCC takes a source for a header and warns about its private types.
set_target_properties(kvkeep_client PROPERTIES UNITY_BUILD OFF)
