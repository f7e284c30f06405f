cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)
include(../strict.cmake)

add_executable(consumer main.cpp second.cpp)
target_link_libraries(consumer PRIVATE kvcache::kvcache)
