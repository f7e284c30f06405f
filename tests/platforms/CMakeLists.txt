# Tests that need only a compiler, for any platform. A project of its own, which takes the library as a user does.

cmake_minimum_required(VERSION 3.21)
project(kvcache_platforms LANGUAGES CXX)
add_subdirectory(../.. kvcache)
enable_testing()

include_directories(..)
link_libraries(kvcache::kvcache)
if(MSVC)
  add_compile_options(/W3 /utf-8)
else()
  add_compile_options(-Wall -Wextra -Wconversion -Wshadow -Wpedantic -Werror)
endif()

# It must notice a NaN, whatever the flags.
add_library(reference OBJECT ../support/reference.cpp)
target_compile_options(reference PRIVATE $<$<NOT:$<BOOL:${MSVC}>>:-fno-fast-math>)

set(KERNEL_FLAGS "" CACHE STRING "More flags for the kernels, the one program that an optimizer is likely to change")
add_executable(kernels ../cpu/instruction_sets.cpp)
target_link_libraries(kernels PRIVATE reference)
target_compile_options(kernels PRIVATE ${KERNEL_FLAGS})
add_test(NAME kernels COMMAND kernels)

add_executable(core core.cpp)
add_test(NAME core COMMAND core)
add_test(NAME misuse COMMAND core scale)
set_tests_properties(misuse PROPERTIES PASS_REGULAR_EXPRESSION "usage_error: scale must be finite")

if(TARGET kvcache::tiers)
  add_executable(tiers tiers.cpp)
  target_link_libraries(tiers PRIVATE kvcache::tiers)
  add_test(NAME tiers COMMAND tiers ${PROJECT_SOURCE_DIR}/../tier/fixtures/version-1 ${PROJECT_BINARY_DIR})
endif()
