# Not instrumented: the memory that it touches for a kernel goes through memcpy, which is checked anyway.
add_library(emulator STATIC instructions.cpp runtime.cpp threads.cpp)
target_include_directories(emulator BEFORE PUBLIC include ..)
target_link_libraries(emulator PUBLIC kvcache::kvcache PRIVATE boost_context)
target_compile_options(emulator PRIVATE -O2 -fno-builtin-memcpy -fno-builtin-memset INTERFACE -Wno-unknown-pragmas)

add_executable(planted_bugs planted_bugs.cpp)
target_link_libraries(planted_bugs PRIVATE emulator sanitizers)

function(kvcache_plant finding)
  foreach(bug IN LISTS ARGN)
    add_test(NAME "emulated/planted ${bug}" COMMAND planted_bugs ${bug})
    set_tests_properties("emulated/planted ${bug}" PROPERTIES
      LABELS emulated PASS_REGULAR_EXPRESSION "the sound program passes.*${finding}")
  endforeach()
endfunction()
kvcache_plant("wrong result"
  missing_barrier missing_commit missing_wait missing_warp_barrier reused_staging stale_shared_memory wrong_stream)
kvcache_plant("divergent" divergent_barrier divergent_warp)
kvcache_plant("misaligned" misaligned_copy)
if(KVCACHE_SANITIZE)
  kvcache_plant("(overflow|out of bounds|use-after-poison)" dynamic_overrun global_overrun host_reads_device static_overrun)
endif()

set(decode_on_cuda ${PROJECT_SOURCE_DIR}/examples/decode/on_cuda.cu)
set_source_files_properties(../cuda/all_cases.cu ../cuda/transfers.cu ${decode_on_cuda} PROPERTIES LANGUAGE CXX)

add_executable(test_emulated ../cuda/all_cases.cu ../cuda/transfers.cu)
target_include_directories(test_emulated PRIVATE include ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(test_emulated PRIVATE emulator kvcache::tiers kernel_cases reference sanitizers)
kvcache_add_cases(test_emulated emulated)

add_executable(decode_emulated ${decode_on_cuda})
target_include_directories(decode_emulated PRIVATE include)
target_compile_options(decode_emulated PRIVATE -O0)
target_link_libraries(decode_emulated PRIVATE emulator decode)
kvcache_add_script(emulated "kvcache-decode" decode/test_cuda.py $<TARGET_FILE:decode_emulated>)

add_custom_target(emulated_tests)
add_dependencies(emulated_tests planted_bugs test_emulated decode_emulated)
