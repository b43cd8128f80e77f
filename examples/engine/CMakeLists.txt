cmake_minimum_required(VERSION 3.25)
project(example_engine LANGUAGES CXX)

find_package(kvkeep 0.1 REQUIRED)

add_executable(example_engine main.cc)
target_link_libraries(example_engine PRIVATE kvkeep::kvkeep)
