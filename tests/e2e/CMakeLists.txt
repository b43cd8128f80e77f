# For the tests of tool calls.
kvkeep_program(scripted_server SOURCES scripted_server.cc LIBRARIES kvkeep_api kvkeep_fakes)
