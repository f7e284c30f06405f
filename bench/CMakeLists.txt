add_executable(bench_attention attention.cpp machine_limits.cpp)
target_link_libraries(bench_attention PRIVATE kvcache::kvcache benchmark::benchmark)

# Only the probes are built for this CPU. The kernels get the flags that any user's build has.
set_source_files_properties(machine_limits.cpp PROPERTIES COMPILE_OPTIONS "${KVCACHE_NATIVE_FLAGS};-O2;-ffp-contract=fast")
