cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)
set(components remote)
include(../strict.cmake)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED OFF) # hiredis's headers do need leniency

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE kvcache::remote)
