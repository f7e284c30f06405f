cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

if(KVCACHE_SOURCE)
  add_subdirectory(${KVCACHE_SOURCE} kvcache)
else()
  find_package(kvcache 0.1 REQUIRED)
endif()

add_executable(consumer main.cpp second.cpp)
target_link_libraries(consumer PRIVATE kvcache::kvcache)
