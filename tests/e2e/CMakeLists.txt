# For the tests of tool calls.
add_executable(scripted_server scripted_server.cc)
kvkeep_set_flags(scripted_server)
target_link_libraries(scripted_server PRIVATE kvkeep_api kvkeep_fakes)
