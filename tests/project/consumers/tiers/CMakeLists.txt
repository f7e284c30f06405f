cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)
set(components tiers)
include(../strict.cmake)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED OFF) # for OpenSSL's and xxHash's headers

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE kvcache::tiers)
