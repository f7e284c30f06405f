add_executable(test_tiers all_cases.cpp)
target_link_libraries(test_tiers PRIVATE test_settings kvcache::remote)
target_compile_definitions(test_tiers PRIVATE KVCACHE_TESTS="${PROJECT_SOURCE_DIR}/tests")
target_link_options(test_tiers PRIVATE LINKER:--wrap=write,--wrap=fsync) # for system_calls.hpp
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
