add_library(workloads STATIC machine_limits.cpp workload.cpp)
set_target_properties(workloads PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_link_libraries(workloads PUBLIC kvcache::kvcache)

add_executable(bench_attention attention.cpp)
target_link_libraries(bench_attention PRIVATE workloads benchmark::benchmark)

add_executable(bench_manager manager.cpp)
target_link_libraries(bench_manager PRIVATE kvcache::kvcache benchmark::benchmark)

add_executable(bench_tiers tiers.cpp)
target_include_directories(bench_tiers PRIVATE ../tests)
target_link_libraries(bench_tiers PRIVATE kvcache::remote benchmark::benchmark)

# What peers/compare.py loads.
add_library(contender_kvcache MODULE peers/kvcache.cpp)
target_include_directories(contender_kvcache PRIVATE .)
target_link_libraries(contender_kvcache PRIVATE workloads)

# Only the probes are built for this CPU. The kernels get the flags that any user's build has.
set_source_files_properties(machine_limits.cpp PROPERTIES COMPILE_OPTIONS "${KVCACHE_NATIVE_FLAGS};-O2;-ffp-contract=fast")

if(KVCACHE_BUILD_CUDA)
  add_executable(bench_gpu gpu/attention.cu)
  target_include_directories(bench_gpu PRIVATE ../tests)
  target_link_libraries(bench_gpu PRIVATE kvcache::cuda)

  find_path(FLASHINFER_DATA include/flashinfer/page.cuh PATHS ${PROJECT_SOURCE_DIR}/build/deps/flashinfer/data)
  if(FLASHINFER_DATA AND NOT KVCACHE_QUICK)
    # As FlashInfer builds itself, with its own copy of CCCL.
    add_library(flashinfer OBJECT gpu/flashinfer.cu gpu/flashinfer_latent.cu)
    target_link_libraries(flashinfer PRIVATE kvcache::cuda)
    target_include_directories(flashinfer SYSTEM PRIVATE ${FLASHINFER_DATA}/include ${FLASHINFER_DATA}/cutlass/include)
    target_include_directories(flashinfer PRIVATE
      ${FLASHINFER_DATA}/cccl/cub ${FLASHINFER_DATA}/cccl/libcudacxx/include ${FLASHINFER_DATA}/cccl/thrust)
    target_compile_options(flashinfer PRIVATE --use_fast_math --expt-relaxed-constexpr -w)
    list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" 90a-real OUTPUT_VARIABLE with_wgmma)
    set_target_properties(flashinfer PROPERTIES CUDA_ARCHITECTURES "${with_wgmma}")
    target_link_libraries(bench_gpu PRIVATE flashinfer)
    target_compile_definitions(bench_gpu PRIVATE KVCACHE_WITH_FLASHINFER)
  endif()
endif()

if(TARGET emulator)
  kvcache_emulate(bench_emulated bench_gpu)
  add_test(NAME "emulated/the GPU benchmark" COMMAND bench_emulated --smoke)
  set_tests_properties("emulated/the GPU benchmark" PROPERTIES LABELS emulated FAIL_REGULAR_EXPRESSION warning)

  add_executable(bench_instructions gpu/instructions.cu)
  target_link_libraries(bench_instructions PRIVATE kvcache::cuda emulator)
  set_target_properties(bench_instructions PROPERTIES CUDA_ARCHITECTURES 80-virtual CUDA_RUNTIME_LIBRARY None)
endif()
