option(KVCACHE_SANITIZE "Run the tests under AddressSanitizer and UndefinedBehaviorSanitizer" ON)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# Settings for every test program. Assertions stay on, and -Og keeps sanitized builds quick.
add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE .)
target_link_libraries(test_settings INTERFACE kvcache::kvcache Catch2::Catch2WithMain)
target_compile_options(test_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-UNDEBUG $<$<NOT:$<CONFIG:Debug>>:-Og>>)

add_library(sanitizers INTERFACE)
if(KVCACHE_SANITIZE)
  target_compile_options(sanitizers INTERFACE -fsanitize=address,undefined -fno-sanitize-recover=all)
  # Checks as calls, and none of those that AddressSanitizer repeats: inline, they triple the build time.
  target_compile_options(sanitizers INTERFACE -fno-sanitize=null,object-size,pointer-overflow,vptr
    $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  target_link_options(sanitizers INTERFACE -fsanitize=address,undefined)
endif()

add_library(reference OBJECT support/reference.cpp)
target_link_libraries(reference PUBLIC test_settings)
set_source_files_properties(support/reference.cpp support/session.cpp PROPERTIES COMPILE_OPTIONS -O1)

# The bodies that every back end must pass. They hold no library code, so they are not instrumented.
add_library(kernel_cases OBJECT support/session.cpp kernels/attention.cpp kernels/budgets.cpp kernels/cells.cpp
  kernels/foreign_tensors.cpp kernels/layers.cpp kernels/masks.cpp kernels/planes.cpp kernels/sharing.cpp kernels/slow_memory.cpp
  kernels/staged_keys.cpp kernels/tiers.cpp kernels/chosen_keys.cpp kernels/trees.cpp kernels/encoders.cpp
  kernels/selective_reading.cpp)
target_link_libraries(kernel_cases PUBLIC test_settings kvcache::tiers)

add_executable(test_manager
  conformance/policies.cpp core/layers.cpp core/numbers.cpp core/shapes.cpp core/sizing.cpp core/states.cpp
  eviction/orders.cpp manager/accounting.cpp manager/budgets.cpp manager/checkpoints.cpp manager/drafts_and_media.cpp
  manager/prefix_reuse.cpp manager/prompt_caching.cpp manager/random_operations.cpp manager/scheduling.cpp
  manager/slow_memory.cpp manager/windows.cpp storage/formats.cpp storage/summaries.cpp)
set_target_properties(test_manager PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0) # each manager is compiled once
target_include_directories(test_manager PRIVATE ../examples)
target_link_libraries(test_manager PRIVATE reference sanitizers)

add_executable(test_cpu cpu/any_cache.cpp cpu/cpu_device.cpp cpu/determinism.cpp cpu/integer_products.cpp
  cpu/kernel_calls.cpp cpu/read_ahead.cpp cpu/shards.cpp cpu/thread_pool.cpp)
set_target_properties(test_cpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0) # so that each kernel is compiled once
target_link_libraries(test_cpu PRIVATE kernel_cases reference sanitizers)

# Millions of steps need the optimizer, and no sanitizer.
add_executable(test_endurance cpu/endurance.cpp)
target_link_libraries(test_endurance PRIVATE reference)
set_source_files_properties(cpu/endurance.cpp PROPERTIES COMPILE_OPTIONS -O2)

add_executable(test_docs docs/samples.cpp)
target_link_libraries(test_docs PRIVATE test_settings)

add_custom_target(tests)
add_dependencies(tests test_manager test_cpu test_endurance test_docs kvcache-decode kvcache-quality kvcache-quickstart
  kvcache-any-cache kvcache-hybrid kvcache-layers kvcache-replay kvcache-shards kvcache-size)

include(support/add_cases.cmake)
kvcache_add_cases(test_manager manager)
kvcache_add_cases(test_cpu cpu)
kvcache_add_cases(test_endurance cpu)
kvcache_add_cases(test_docs docs)

include(support/add_script.cmake)
kvcache_add_script(project "headers under g++" project/test_headers.py g++ Together)
kvcache_add_script(slow "headers under clang" project/test_headers.py clang++ Together)
kvcache_add_script(slow "each header alone" project/test_headers.py clang++ Alone)
foreach(cpu X86 Avx512 Arm)
  kvcache_add_script(slow "instruction sets: ${cpu}" cpu/test_instruction_sets.py ${cpu})
endforeach()
foreach(manager Cmake Conan Vcpkg)
  kvcache_add_script(slow "consumers: ${manager}" project/test_consumers.py ${KVCACHE_xxhash_INCLUDE_DIR}/xxhash.h
    ${KVCACHE_xxhash_LIBRARY} ${manager})
endforeach()
foreach(platform Mingw Macos Libcxx EngineFlags Microsoft)
  kvcache_add_script(slow "platforms: ${platform}" platforms/test_platforms.py ${KVCACHE_xxhash_INCLUDE_DIR}
    ${OPENSSL_INCLUDE_DIR} ${KVCACHE_hiredis_INCLUDE_DIR} ${platform})
endforeach()
set_tests_properties("slow/instruction sets: X86" "slow/instruction sets: Arm" "slow/platforms: Mingw"
  PROPERTIES COST 100) # these start first
kvcache_add_script(project "layering and code samples" project/test_structure.py)
kvcache_add_script(project "portable spellings" project/test_spellings.py)
kvcache_add_script(project "skips" project/test_skips.py ${Catch2_DIR})
kvcache_add_script(tools "kvcache-replay" tools/test_replay.py $<TARGET_FILE:kvcache-replay>)
kvcache_add_script(tools "kvcache-size" tools/test_size.py $<TARGET_FILE:kvcache-size>)
kvcache_add_script(data "published configs and trace" tools/test_outside_data.py $<TARGET_FILE:kvcache-size>
  $<TARGET_FILE:kvcache-replay>)
kvcache_add_script(decode "prompts" decode/test_prompts.py)
kvcache_add_script(decode "small random models" decode/test_tiny_models.py)
kvcache_add_script(decode "kvcache-quality" decode/test_quality.py $<TARGET_FILE:kvcache-quality>)
kvcache_add_script(decode "fetching by name" decode/test_hub.py)
kvcache_add_script(decode "the real model" decode/test_real_model.py)
set_tests_properties("decode/the real model" PROPERTIES RUN_SERIAL ON)

add_subdirectory(tier)
add_subdirectory(cuda)
add_subdirectory(emulator)

function(kvcache_add_example name expected_output)
  add_test(NAME "examples/${name}" COMMAND kvcache-${name})
  set_tests_properties("examples/${name}" PROPERTIES LABELS examples PASS_REGULAR_EXPRESSION "${expected_output}")
endfunction()
kvcache_add_example(quickstart "a: 0 .*a: 99 .*b: 0 ")
kvcache_add_example(hybrid "^0 tokens .* 100.96 tokens .* 100.*it is 115")
kvcache_add_example(layers "0 keeps 10 .*1 keeps 15 .*2 keeps 63 .*3 shares 63 ")
kvcache_add_example(any-cache "int8 holds 100 tokens .* back as 0.(29|3)")
kvcache_add_example(shards "heads each: equal.*layers each: equal")
