cmake_minimum_required(VERSION 3.21)

file(STRINGS include/kvcache/core/version.hpp version_line REGEX "version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(kvcache VERSION ${version} DESCRIPTION "A header-only KV cache for LLM inference" LANGUAGES CXX)

option(KVCACHE_BUILD_EXAMPLES "Build the examples" OFF)
option(KVCACHE_BUILD_TESTS "Build the tests, and the examples that they run" OFF)
option(KVCACHE_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(KVCACHE_BUILD_CUDA "Build those of them that need nvcc as well" OFF)
option(KVCACHE_INSTALL "Add install rules" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(kvcache INTERFACE)
add_library(kvcache::kvcache ALIAS kvcache)
target_include_directories(kvcache INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(kvcache INTERFACE cxx_std_20)
target_link_libraries(kvcache INTERFACE Threads::Threads)
# Not `cuda_std_20`, which CMake 3.25 rejects.
target_compile_options(kvcache INTERFACE $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-std=c++20>)

if(KVCACHE_INSTALL)
  include(cmake/install.cmake)
endif()

if(KVCACHE_BUILD_EXAMPLES OR KVCACHE_BUILD_TESTS OR KVCACHE_BUILD_BENCHMARKS)
  include(cmake/development.cmake)
  include(cmake/dependencies.cmake)
  if(KVCACHE_BUILD_CUDA)
    include(cmake/cuda.cmake)
  endif()
endif()
if(KVCACHE_BUILD_EXAMPLES OR KVCACHE_BUILD_TESTS)
  add_subdirectory(examples)
endif()
if(KVCACHE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(KVCACHE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
