add_executable(kvcache-quickstart quickstart.cpp)
target_link_libraries(kvcache-quickstart PRIVATE kvcache::kvcache)

if(KVCACHE_BUILD_CUDA)
  add_executable(kvcache-own-kernel cuda/own_kernel.cu)
  target_include_directories(kvcache-own-kernel PRIVATE .)
  target_link_libraries(kvcache-own-kernel PRIVATE kvcache::cuda)
  set_target_properties(kvcache-own-kernel PROPERTIES CUDA_ARCHITECTURES "${KVCACHE_EXAMPLE_ARCHITECTURES}")
endif()

add_subdirectory(tools)
