# kvkeep._native, on which python/kvkeep builds the typed API.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(kvkeep_python NB_SUPPRESS_WARNINGS NB_DOMAIN kvkeep
  bind_cache.cc bind_layout.cc bind_plan.cc bindings.cc module.cc)
# nanobind's own sources are not written to share a file, and are not ours to lint.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
kvkeep_set_flags(kvkeep_python)
target_include_directories(kvkeep_python PRIVATE ..)
target_link_libraries(kvkeep_python PRIVATE kvkeep_paged kvkeep_plan kvkeep::xxhash)
target_link_options(kvkeep_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(kvkeep_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS kvkeep_python DESTINATION kvkeep COMPONENT python EXCLUDE_FROM_ALL)
