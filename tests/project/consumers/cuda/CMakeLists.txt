cmake_minimum_required(VERSION 3.21)
set(CMAKE_CUDA_ARCHITECTURES 80-virtual CACHE STRING "")
project(consumer LANGUAGES CXX CUDA)
set(components cuda)
include(../strict.cmake)

add_executable(consumer main.cu)
target_link_libraries(consumer PRIVATE kvcache::cuda)
