# A project of its own. Give it an installed ggml, or set GGML_SOURCE to a folder with ggml's source.
cmake_minimum_required(VERSION 3.21)
project(kvcache-ggml LANGUAGES C CXX)

if(GGML_SOURCE)
  add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)
  if(NOT TARGET ggml::ggml)
    add_library(ggml::ggml ALIAS ggml)
  endif()
else()
  find_package(ggml REQUIRED)
endif()

find_package(kvcache QUIET)
if(NOT kvcache_FOUND)
  add_subdirectory(../.. kvcache)
endif()

add_executable(kvcache-ggml main.cpp)
target_link_libraries(kvcache-ggml PRIVATE kvcache::kvcache ggml::ggml)
