add_library(cpu_pools STATIC any_cache/pools.cpp)
target_include_directories(cpu_pools PUBLIC .)
target_link_libraries(cpu_pools PUBLIC kvcache::kvcache)

add_executable(kvcache-quickstart quickstart.cpp)
add_executable(kvcache-hybrid hybrid.cpp)
add_executable(kvcache-layers layers.cpp)
add_executable(kvcache-shards shards.cpp)
foreach(example quickstart hybrid layers shards)
  target_link_libraries(kvcache-${example} PRIVATE kvcache::kvcache)
endforeach()
add_executable(kvcache-any-cache any_cache/main.cpp)
target_link_libraries(kvcache-any-cache PRIVATE cpu_pools)
# They run for a moment, and unoptimised they build in half the time.
set_source_files_properties(hybrid.cpp layers.cpp shards.cpp any_cache/main.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(KVCACHE_BUILD_CUDA)
  add_executable(kvcache-own-kernel cuda/own_kernel.cu)
  target_include_directories(kvcache-own-kernel PRIVATE .)
  target_link_libraries(kvcache-own-kernel PRIVATE kvcache::cuda)
  set_target_properties(kvcache-own-kernel PROPERTIES CUDA_ARCHITECTURES "${KVCACHE_EXAMPLE_ARCHITECTURES}")
endif()

add_subdirectory(tools)
