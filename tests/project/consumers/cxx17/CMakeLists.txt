cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
include(../strict.cmake)

# Linked privately, the library raises this one target to C++20.
add_library(prefix_cache STATIC prefix_cache.cpp)
target_link_libraries(prefix_cache PRIVATE kvcache::kvcache)

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE prefix_cache)
