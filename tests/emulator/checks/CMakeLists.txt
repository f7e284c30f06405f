set(CMAKE_CUDA_FLAGS_RELEASE "-O0") # for host code: device code is always optimised

# On a GPU, the same cases show whether the emulator's idea of each instruction is right.
add_executable(test_ptx)
kvcache_add_cuda_unity_source(test_ptx arithmetic.cu cooperation.cu matrices.cu runtime.cu) # nvcc reads Catch2 once
target_link_libraries(test_ptx PRIVATE test_settings kvcache::cuda)
set_target_properties(test_ptx PROPERTIES CUDA_ARCHITECTURES 80)
add_dependencies(tests test_ptx)
kvcache_add_cases(test_ptx gpu)
kvcache_emulate(test_ptx_emulated test_ptx)
kvcache_add_cases(test_ptx_emulated emulated)

add_executable(planted_bugs planted_bugs.cu)
target_link_libraries(planted_bugs PRIVATE emulator kvcache::cuda)
set_target_properties(planted_bugs PROPERTIES CUDA_ARCHITECTURES 80 CUDA_RUNTIME_LIBRARY None)
add_dependencies(emulated_tests planted_bugs)

function(kvcache_plant finding)
  foreach(bug IN LISTS ARGN)
    add_test(NAME "emulated/planted ${bug}" COMMAND planted_bugs ${bug})
    set_tests_properties("emulated/planted ${bug}" PROPERTIES
      LABELS emulated PASS_REGULAR_EXPRESSION "the sound program passes.*${finding}")
  endforeach()
endfunction()
kvcache_plant(unnoticed nothing)
kvcache_plant("wrong result"
  asm_early_wait asm_short_copy asm_wrong_shuffle missing_commit missing_wait ordered_blocks ordered_warps
  reused_staging stale_global_memory stale_local_memory stale_shared_memory wrong_stream)
kvcache_plant("race: .* no barrier" missing_barrier)
kvcache_plant("race: .* no __syncwarp" early_overwrite global_race missing_warp_barrier)
kvcache_plant("divergent barrier" divergent_barrier)
kvcache_plant("divergent warp" asm_wrong_mask divergent_shuffle divergent_warp)
kvcache_plant("misaligned" asm_misaligned_offset misaligned_copy misaligned_load misaligned_store)
kvcache_plant("out of bounds of global" freed_memory global_overrun)
kvcache_plant("out of bounds of shared" asm_generic_address dynamic_overrun static_overrun)
kvcache_plant("out of bounds of local" local_overrun)
kvcache_plant("the host touched device memory" host_reads_device)
kvcache_plant("the memory of device 1" other_device)
kvcache_plant("unknown opcode pmevent" asm_unknown_opcode)
kvcache_plant("unknown modifier .rc8" asm_unknown_modifier)
