add_executable(bench_attention attention.cpp machine_limits.cpp)
target_link_libraries(bench_attention PRIVATE kvcache::kvcache benchmark::benchmark)

# Only the probes are built for this CPU. The kernels get the flags that any user's build has.
set_source_files_properties(machine_limits.cpp PROPERTIES COMPILE_OPTIONS "${KVCACHE_NATIVE_FLAGS};-O2;-ffp-contract=fast")

if(KVCACHE_BUILD_CUDA)
  add_executable(bench_gpu gpu/attention.cu)
  target_link_libraries(bench_gpu PRIVATE kvcache::kvcache)

  find_path(FLASHINFER_INCLUDE_DIR flashinfer/page.cuh PATHS ${PROJECT_SOURCE_DIR}/build/deps/flashinfer/data/include)
  if(FLASHINFER_INCLUDE_DIR)
    target_sources(bench_gpu PRIVATE gpu/flashinfer.cu)
    target_compile_definitions(bench_gpu PRIVATE KVCACHE_WITH_FLASHINFER)
    target_include_directories(bench_gpu SYSTEM PRIVATE ${FLASHINFER_INCLUDE_DIR})
    # As FlashInfer builds itself.
    set_source_files_properties(gpu/flashinfer.cu PROPERTIES COMPILE_OPTIONS "-O3;--use_fast_math;--expt-relaxed-constexpr;-w")
  endif()
endif()
