add_executable(test_tiers ../docs/tier_samples.cpp chain.cpp contention.cpp disk.cpp hybrid.cpp hybrid_saved.cpp
  prometheus.cpp remote.cpp saved.cpp slow_memory.cpp system_calls.cpp tls.cpp windows.cpp)
set_target_properties(test_tiers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0) # each cache is compiled once
target_link_libraries(test_tiers PRIVATE test_settings kvcache::remote)
target_compile_definitions(test_tiers PRIVATE KVCACHE_TESTS="${PROJECT_SOURCE_DIR}/tests")
target_link_options(test_tiers PRIVATE LINKER:--wrap=write,--wrap=fsync) # for system_calls.cpp
if(KVCACHE_SANITIZE)
  target_compile_options(test_tiers PRIVATE -fsanitize=thread)
  target_link_options(test_tiers PRIVATE -fsanitize=thread)
endif()
kvcache_add_cases(test_tiers tiers)
add_dependencies(tests test_tiers)

# test_format.py builds the fuzzer with clang. This gives the linter its flags.
add_library(fuzz_record OBJECT EXCLUDE_FROM_ALL fuzz_record.cpp)
target_link_libraries(fuzz_record PRIVATE test_settings kvcache::tiers)
get_filename_component(xxhash_folder ${KVCACHE_xxhash_LIBRARY} DIRECTORY)
kvcache_add_script(slow "the stored format, and its fuzzer" tier/test_format.py -idirafter ${KVCACHE_xxhash_INCLUDE_DIR}
  ${KVCACHE_xxhash_LIBRARY} ${OPENSSL_CRYPTO_LIBRARY} -Wl,-rpath,${xxhash_folder})
