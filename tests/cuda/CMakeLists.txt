if(NOT KVCACHE_BUILD_CUDA)
  add_test(NAME "gpu/not built" COMMAND ${CMAKE_COMMAND} -E echo "skipped: KVCACHE_BUILD_CUDA is off")
  set_tests_properties("gpu/not built" PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

set(CMAKE_CUDA_FLAGS_RELEASE "-O0 -DNDEBUG") # for host code: device code is always optimised
add_executable(test_gpu)
# One unit, so that each kernel is compiled once.
kvcache_add_cuda_unity_source(test_gpu devices.cu kernel_calls.cu stream_order.cu tensor_cores.cu cuda_device.cu
  any_device.cu export_table.cu listed_keys.cu replays.cu split_memory.cu transfers.cu)
target_include_directories(test_gpu PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(test_gpu PRIVATE kvcache::cuda kvcache::tiers kernel_cases reference)
set_target_properties(test_gpu PROPERTIES CUDA_ARCHITECTURES "${KVCACHE_TEST_ARCHITECTURES}")
target_compile_options(test_gpu PRIVATE ${KVCACHE_TEST_CODE})
add_dependencies(tests test_gpu kvcache-own-kernel)
kvcache_add_cases(test_gpu gpu)

kvcache_add_script(gpu "kvcache-decode" decode/test_cuda.py $<TARGET_FILE:kvcache-decode>)
add_test(NAME "gpu/own kernel example" COMMAND kvcache-own-kernel)
set_tests_properties("gpu/own kernel example" PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "no CUDA device")

kvcache_add_script(project "CUDA machine code" project/test_machine_code.py $<TARGET_FILE:test_gpu>)
