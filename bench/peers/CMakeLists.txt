# A project of its own, so that ggml gets its own flags. GGML_SOURCE is a folder with ggml's source.
cmake_minimum_required(VERSION 3.21)
project(kvcache-peers LANGUAGES C CXX)

# Built for this CPU, and with the faster matrix products that llama.cpp turns on.
set(GGML_NATIVE ON CACHE BOOL "")
set(GGML_LLAMAFILE ON CACHE BOOL "")
add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)
add_subdirectory(../.. kvcache)

add_library(contender_ggml MODULE ggml.cpp)
target_include_directories(contender_ggml PRIVATE ..)
target_link_libraries(contender_ggml PRIVATE kvcache::kvcache ggml-cpu ggml-base)
