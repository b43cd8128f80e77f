# Other people's headers, which most sources include and which take longer to read than the sources
# do. Only our own builds precompile them, so the wheel's build shows a missing #include.

find_package(GTest REQUIRED)
file(CONFIGURE OUTPUT empty.cc CONTENT "")

foreach(target product_headers test_headers)
  add_library(${target} OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
  kvkeep_set_flags(${target})
  target_compile_options(${target} PRIVATE -pthread)
  target_link_libraries(${target} PRIVATE fmt::fmt nlohmann_json::nlohmann_json tl::expected)
  target_precompile_headers(${target} PRIVATE
    <algorithm> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem> <fstream>
    <functional> <future> <list> <map> <memory> <mutex> <numeric> <optional> <random> <ranges> <set>
    <span> <string> <thread> <unordered_map> <unordered_set> <variant> <vector>
    <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp> <tl/expected.hpp>)
endforeach()
target_compile_options(test_headers PRIVATE -O0)
target_link_libraries(test_headers PRIVATE GTest::gmock_main)
target_precompile_headers(test_headers PRIVATE <gmock/gmock.h> <gtest/gtest.h>)
